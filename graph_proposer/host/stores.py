"""Data-parallel ranks meet at torch stores, which listen on every interface whatever address they are given."""

import socket
from typing import Any

from torch.distributed import TCPStore  # type: ignore[attr-defined]
from vllm.distributed import utils


def _store_on_its_address(host_name: str, port: int, **kwargs: Any) -> TCPStore:
    if kwargs.get("is_master") and "master_listen_fd" not in kwargs:
        listener = socket.create_server((host_name, port))
        port = listener.getsockname()[1]
        kwargs["master_listen_fd"] = listener.detach()
    return TCPStore(host_name, port, **kwargs)


def install() -> None:
    utils.TCPStore = _store_on_its_address
