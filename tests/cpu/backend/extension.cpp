// The parts of vLLM's extension that unquantized decoders need. As one file, they read torch's headers once.
#include "cpu/activation.cpp"
#include "cpu/cpu_attn.cpp"
#include "cpu/cpu_fused_moe.cpp"
#include "cpu/cpu_isa.cpp"
#include "cpu/dnnl_helper.cpp"
#include "cpu/dnnl_kernels.cpp"
#include "cpu/layernorm.cpp"
#include "cpu/pos_encoding.cpp"
#include "cpu/torch_bindings.cpp"
#include "cpu/utils.cpp"
#ifdef __AVX512F__
#define KernelVecType ShmVecType  // another of these files has a private type of that name
#include "cpu/shm.cpp"
#endif

// The linker puts this in the place of every other kernel.
extern "C" void left_out() { TORCH_CHECK(false, "The trimmed CPU build of vLLM leaves this kernel out. See docs/cpu.md."); }
