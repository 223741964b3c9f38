"""What Triton would compile a launch for. A launch with a new specialization waits for the compiler."""

from functools import cache

from triton.backends.compiler import BaseBackend
from triton.runtime.jit import JITFunction, create_function_from_signature


@cache
def _binder(kernel):
    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, BaseBackend)


def specialization(kernel, args, constants):
    """By Triton's own rule, for a kernel that its interpreter holds."""
    arguments, kinds, _ = _binder(kernel)(*args, **constants)
    return kernel.fn.__name__, *zip(arguments, kinds, strict=True)
