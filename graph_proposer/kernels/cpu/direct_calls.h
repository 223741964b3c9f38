// Ways around torch's dispatcher. Each product streams its weights through the CPU's caches, so the code that runs
// between two of them is fetched from memory every time, and the less of it there is the better.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

using Handle = AtenTensorHandle;  // how a compiled graph holds a tensor: a pointer to one, which its holder deletes

// The name by which a compiled graph calls an operator. capture/direct_calls.py declares it from the operator's schema.
// The graph is C++ too, and catches what an operator throws.
#define DIRECT_CALL(name) extern "C" AOTITorchError aoti_torch_cpu_##name

inline const at::Tensor& borrow(Handle tensor) { return *reinterpret_cast<at::Tensor*>(tensor); }

inline std::optional<at::Tensor> borrow(Handle* tensor) { return tensor ? std::optional(borrow(*tensor)) : std::nullopt; }

inline AOTITorchError give(at::Tensor result, Handle* out) {
  *out = reinterpret_cast<Handle>(new at::Tensor(std::move(result)));
  return AOTI_TORCH_SUCCESS;
}

inline AOTITorchError give(const std::tuple<at::Tensor, at::Tensor>& results, Handle* first, Handle* second) {
  return give(std::get<0>(results), first), give(std::get<1>(results), second);
}

inline at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType type) { return at::detail::empty_cpu(sizes, type); }
