"""ACL graphs: Ascend's stream capture. Each attention call is a task, which every replay issues again."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import torch
import torch_npu
from torch import Tensor

from graph_proposer.capture.acl_attention import (
    ATTENTION,
    LENGTHS,
    Cut,
    Options,
    SubstituteAttention,
    attention_lengths,
    empty_results,
)
from graph_proposer.capture.acl_workspace import Workspace
from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, OutOfResources, Outputs, Replay

# No capture starts with less than this free: the sampler and the collectives allocate after us.
RESERVE_BYTES = 256 << 20
# CANN's error code, and the words that its drivers use.
_OUT_OF_STREAMS = "207008", "insufficient_stream_resources", "stream resources are insufficient", "alloc sq cq fail"


class Task(NamedTuple):
    """One attention call in a graph."""

    launch: Callable[..., object]  # takes only the lengths. Holding it keeps the memory of the call's tensors
    handle: object
    event: "torch_npu.npu.ExternalEvent"  # the replay waits for this event just before the task
    cut: Cut | None

    def update(self, stream: "torch_npu.npu.Stream", lengths: list[int]) -> None:
        torch_npu.npu.graph_task_update_begin(stream, self.handle)
        self.launch(**{LENGTHS: lengths})
        torch_npu.npu.graph_task_update_end(stream)
        self.event.record(stream)


class AclGraph(NamedTuple):
    graph: "torch_npu.npu.NPUGraph"
    tasks: list[Task]
    outputs: Outputs
    num_rows: int
    update_stream: "torch_npu.npu.Stream"

    def replay(self, host_lengths: HostLengths) -> Outputs:
        # This is checked first. The device waits from the replay to the last update, so an exception would hang it.
        if len(host_lengths) != self.num_rows:
            raise ValueError(f"A graph of {self.num_rows} rows was given {len(host_lengths)} lengths.")
        lengths = {cut: attention_lengths(host_lengths, cut) for cut in {task.cut for task in self.tasks}}
        # Without this wait an update could reach the previous replay, which may still be running.
        self.update_stream.wait_stream(torch_npu.npu.current_stream())
        self.graph.replay()
        with torch_npu.npu.stream(self.update_stream):
            for task in self.tasks:
                task.update(self.update_stream, lengths[task.cut])
        return self.outputs


class AclBackend(Backend):
    """`update_stream` is the one that the process already updates graphs on, if any: streams are scarce.

    `on_any_rank` tells whether a condition holds on any rank that captures together with this one.
    `workspace` is one that a server has allocated early, so that its memory budget counts it.
    """

    def __init__(
        self,
        update_stream: "torch_npu.npu.Stream | None" = None,
        on_any_rank: Callable[[bool], bool] = lambda condition: condition,
        workspace: Workspace | None = None,
    ) -> None:
        self._update_stream = torch_npu.npu.Stream() if update_stream is None else update_stream
        self._on_any_rank = on_any_rank
        self._graphs: WeakSet[torch_npu.npu.NPUGraph] = WeakSet()
        self._workspace = workspace or Workspace()

    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        torch_npu.npu.empty_cache()
        if self._on_any_rank(torch_npu.npu.mem_get_info()[0] < RESERVE_BYTES):
            raise OutOfResources(f"less than {RESERVE_BYTES >> 20} MiB of device memory is free")
        attention_calls = _warm_up(function, buffers, host_lengths)

        shortage = None
        try:
            for tensors, options in attention_calls:
                self._workspace.fit(tensors, options, host_lengths)
            graph = self._record(function, buffers, host_lengths)
        except RuntimeError as error:
            if (shortage := _shortage(error)) is None:
                raise
        # Ranks that padded a batch to different buckets would wait for each other forever.
        if self._on_any_rank(shortage is not None):
            raise OutOfResources(shortage or "another rank ran out of streams or memory")
        return graph.replay

    def _record(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> AclGraph:
        graph = torch_npu.npu.NPUGraph()
        tasks: list[Task] = []
        # Our graphs share a memory pool. In the target's pool, the target's replays could overwrite our outputs.
        # A pool ends with its last graph, so `sibling` keeps one graph alive through the capture.
        sibling = next(iter(self._graphs), None)
        pool = torch_npu.npu.graph_pool_handle() if sibling is None else sibling.pool()
        record_task = partial(self._record_task, tasks, host_lengths)
        with (
            # torch.npu.graph stays on its own stream if the capture fails to begin or to end.
            torch_npu.npu.stream(torch_npu.npu.current_stream()),
            torch_npu.npu.graph(graph, pool=pool),
            SubstituteAttention(host_lengths, record_task),
        ):
            outputs = function(buffers, host_lengths)
        self._graphs.add(graph)
        return AclGraph(graph, tasks, outputs, len(host_lengths), self._update_stream)

    def _record_task(
        self,
        tasks: list[Task],
        host_lengths: HostLengths,
        tensors: tuple[Tensor, ...],
        options: Options,
        cut: Cut | None,
    ) -> tuple[Tensor, Tensor]:
        if options.get("input_layout") not in ("TND", "BSND") or not options.get("softmax_lse_flag"):
            raise ValueError(
                "The acl backend captures attention only in the TND and BSND layouts, with its log-sum-exp."
            )
        # A task group may hold only the one operator, so everything is allocated before the group begins.
        out, lse = empty_results(tensors[0])
        launch = partial(ATTENTION.out, *tensors, **options, workspace=self._workspace.tensor, out=[out, lse])

        stream = torch_npu.npu.current_stream()
        event = torch_npu.npu.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        torch_npu.npu.graph_task_group_begin(stream)
        try:
            launch(**{LENGTHS: attention_lengths(host_lengths, cut)})
        finally:  # a capture cannot end with a group open
            handle = torch_npu.npu.graph_task_group_end(stream)
        tasks.append(Task(launch, handle, event, cut))
        return out, lse


def _warm_up(
    function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths
) -> list[tuple[tuple[Tensor, ...], Options]]:
    """Runs the function once, so that operators and collectives set themselves up. Returns its attention calls."""
    calls = []

    def note_and_run(tensors: tuple[Tensor, ...], options: Options, cut: Cut | None) -> tuple[Tensor, Tensor]:
        calls.append((tensors, options))
        out, lse = ATTENTION(*tensors, **options, **{LENGTHS: attention_lengths(host_lengths, cut)})
        return out, lse

    with SubstituteAttention(host_lengths, note_and_run):
        function(buffers, host_lengths)
    return calls


def _shortage(error: BaseException | None) -> str | None:
    """Returns what the device ran out of, if anything. Ending a failed capture can raise again, so causes count too."""
    if error is None:
        return None
    message = str(error).lower()
    if any(marker in message for marker in _OUT_OF_STREAMS):
        return "the device is out of streams"
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in message:
        return "the device is out of memory"
    return _shortage(error.__context__)
