"""What differs between devices. A new device is a file here and a row below."""

from pkgutil import resolve_name

from vllm.platforms import current_platform

from graph_proposer.serving.platforms.base import Platform

# By vLLM's device type. Imported on demand, since each may need a package that only its device has.
PLATFORMS = {"cuda": "cuda:CudaPlatform", "npu": "ascend:AscendPlatform"}


def platform_class() -> type[Platform]:
    name = PLATFORMS.get(current_platform.device_type, "default:DefaultPlatform")
    platform: type[Platform] = resolve_name(f"{__name__}.{name}")
    return platform
