"""vLLM's own functions that write its CPU caches, cut out of its source so that they run on any CPU."""

import ctypes
import re
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parents[2] / ".venv-cpu/source/cpu"

_PROGRAM = """
#include <cstdint>
#include <cstring>
#define TORCH_CHECK_EQ(left, right)
using scalar_t = uint16_t;
using kv_cache_t = uint16_t;
{constants}

template <int64_t head_dim>
{function}

extern "C" void write(scalar_t* key, scalar_t* value, scalar_t* cache, int64_t* slots, int64_t count, int64_t heads,
                      int64_t block_size) {{
  const int64_t row = heads * {dim}, page = block_size * {dim};
  reshape_and_cache<{dim}>(key, value, cache, cache + page, slots, count, row, row, heads, {dim}, {dim}, 0,
                           2 * heads * page, 2 * page, block_size, {dim});
}}
"""


def build_writer(isa, dim, folder):
    """Returns write(key, value, cache, slots), for contiguous tensors of 16 bits."""
    source = (SOURCE / f"cpu_attn_{isa}.hpp").read_text()
    (function,) = re.findall(r"(?ms)^  static void reshape_and_cache\(.*?^  }$", source)
    assert "#if" not in function, "the layout may now depend on the width of the vectors"
    function = re.sub(r"(?ms)^    if constexpr \(fp8_kv\) {.*?^    }$", "", function)
    constants = "\n".join(re.findall(r"(?m)^constexpr static int64_t AMX_.*", source))
    (folder / "write.cpp").write_text(_PROGRAM.format(constants=constants, function=function, dim=dim))
    subprocess.run(["g++", "-shared", "-fPIC", "write.cpp", "-o", "write.so"], cwd=folder, check=True)
    library = ctypes.CDLL(folder / "write.so")

    def write(key, value, cache, slots):
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (key, value, cache, slots)]
        library.write(*pointers, *map(ctypes.c_int64, (len(slots), *cache.shape[1:3])))

    return write
