// vLLM includes this private header of oneDNN's, which no binary package has, to give a memory object a new pointer.
// These types do the same through the public interface.
#pragma once

#include "oneapi/dnnl/dnnl.hpp"

namespace dnnl::impl {
struct memory_storage_t {
  void set_data_handle(void* pointer) { dnnl_memory_set_data_handle(reinterpret_cast<dnnl_memory_t>(this), pointer); }
};
}  // namespace dnnl::impl

struct dnnl_memory_desc {
  int64_t dims[DNNL_MAX_NDIMS];
  struct {
    struct {
      int64_t strides[DNNL_MAX_NDIMS];
    } blocking;
  } format_desc;
};

struct dnnl_memory {
  dnnl::impl::memory_storage_t* memory_storage() { return reinterpret_cast<dnnl::impl::memory_storage_t*>(this); }

  // vLLM writes the number of rows here. Nothing reads it, since on x86 each number of rows has its own primitive.
  const dnnl_memory_desc* md() {
    static dnnl_memory_desc unread;
    return &unread;
  }
};
