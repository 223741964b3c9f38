"""A weight transport for the CPU, since vLLM's own need CUDA. It reads tensors from a file that the trainer names."""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights


@dataclass
class FileUpdate(WeightTransferUpdateInfo):
    path: str
    names: list | None = None  # a chunk of the file


class FileTransfer(WeightTransferEngine):
    """The same calls on the model as the IPC and NCCL transports make."""

    init_info_cls, update_info_cls = WeightTransferInitInfo, FileUpdate

    def init_transfer_engine(self, init_info):
        """There is nothing to connect."""

    def start_weight_update(self):
        start_reload(self.model)

    def receive_weights(self, update):
        tensors = load_file(update.path)
        self.model.load_weights((name, tensors[name]) for name in update.names or tensors)

    def finish_weight_update(self):
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self):
        """There is nothing to close."""


class SparseFileTransfer(FileTransfer):
    """As vLLM's sparse transports, it writes the elements that changed in place, and calls no loader."""

    supports_draft_weight_update = False

    def start_weight_update(self):
        """The model stays as it is."""

    def receive_weights(self, update):
        for name, new in load_file(update.path).items():
            weight = self.model.get_parameter(name).data[: len(new)]
            weight[weight != new] = new[weight != new]

    def finish_weight_update(self):
        finalize_model_weights(self.model)


WeightTransferEngineFactory.register_engine("files", FileTransfer)
WeightTransferEngineFactory.register_engine("sparse_files", SparseFileTransfer)


class Files:
    """As a worker extension, it makes a server's worker import this module."""
