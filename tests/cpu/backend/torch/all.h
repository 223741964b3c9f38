// vLLM's kernels use only tensors and operators. The rest of the real header would triple the time of the build.
#pragma once

#include <torch/library.h>
#include <torch/types.h>
