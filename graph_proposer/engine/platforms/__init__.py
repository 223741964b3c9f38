"""What differs between devices inside a worker."""

from pkgutil import resolve_name

from vllm.platforms import current_platform

from graph_proposer.engine.platforms.default import VllmPlatform

# By device type. Each is imported on demand, since it may need a package that only its device has.
_PLATFORMS = {"cuda": "cuda:CudaPlatform", "npu": "ascend:AscendPlatform"}


def platform_class() -> type[VllmPlatform]:
    # The host platform's device type is "cpu" too.
    name = "cpu:CpuPlatform" if current_platform.is_cpu() else _PLATFORMS.get(current_platform.device_type)
    platform: type[VllmPlatform] = resolve_name(f"{__name__}.{name}") if name else VllmPlatform
    return platform
