"""What differs between devices inside a worker. A new device is a file here and a row in devices.py."""

from pkgutil import resolve_name

from vllm.platforms import current_platform

from graph_proposer.round.devices import device_of
from graph_proposer.serving.platform import Platform


def platform_class() -> type[Platform]:
    platform: type[Platform] = resolve_name(f"{__name__}.{device_of(current_platform.device_type).platform}")
    return platform
