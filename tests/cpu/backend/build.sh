#!/usr/bin/env bash
# Builds a trimmed CPU extension for the vLLM that PYTHON has. With FOLDER on the PYTHONPATH, vLLM runs its CPU backend.
# usage: build.sh PYTHON FOLDER HEAD_SIZE...
set -euo pipefail
here=$(dirname "$(realpath "$0")")
python=$(realpath --no-symlinks "$1")
mkdir -p "$2"
cd "$2"
head_sizes=$(IFS=,; echo "${*:3}")

version=$("$python" -c 'from importlib.metadata import version; print(version("vllm"))')
if [ ! -d source ]; then
  # pip runs a source package's setup.py even to download it, and that imports these.
  "$python" -m pip install --quiet --no-deps --upgrade --target tools --requirement "$here/requirements.txt"
  PYTHONPATH=$PWD/tools VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
    "$python" -m pip download --quiet --no-deps --no-binary vllm --no-build-isolation "vllm==$version"
  tar -xf "vllm-$version.tar.gz" "vllm-$version/csrc"
  mv "vllm-$version/csrc" source
  rm -r tools "vllm-$version" "vllm-$version.tar.gz"
fi
if [ ! -d onednn ]; then
  micromamba create --yes --quiet --prefix "$PWD/onednn" --override-channels --channel conda-forge 'onednn=3.13.4=omp*'
fi

PYTHONPATH=source/cpu "$python" - <<END
import generate_cpu_attn_dispatch as dispatch

dispatch.HEAD_DIMS_32 = [$head_sizes]
dispatch.HEAD_DIMS_16 = []
dispatch.main()
END

torch=$("$python" -c 'from importlib.util import find_spec; print(find_spec("torch").submodule_search_locations[0])')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
# These are the flags of the extension that vLLM would pick for this CPU, but for AMX, -g and the use of libnuma.
instructions=(-mf16c -mavx2)
if grep -qw avx512bw /proc/cpuinfo; then instructions+=(-mavx512f -mavx512vl -mavx512bw -mavx512dq); fi
if grep -qw avx512_bf16 /proc/cpuinfo; then instructions+=(-mavx512bf16 -mavx512vnni); fi
g++ -c "$here/extension.cpp" -o extension.o -std=gnu++20 -O2 -DNDEBUG -fPIC -fopenmp "${instructions[@]}" -w \
  -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3 \
  -I"$here" -Isource -Ionednn/include -I"$torch/include" -I"$torch/include/torch/csrc/api/include" -I"$headers"

link() {
  g++ -shared -fopenmp extension.o -o extension.so "$@" -L"$torch/lib" -ltorch_cpu -lc10 -Lonednn/lib -ldnnl \
    -Wl,-rpath,"$torch/lib:$PWD/onednn/lib"
}
link
mapfile -t missing < <(ldd -r extension.so | sed -En 's/^undefined symbol: (_Z\w+).*extension.so.*/-Wl,--defsym=\1=left_out/p')
link "${missing[@]}"

cp "$here/sitecustomize.py" .
mkdir -p stand_ins-0.dist-info
printf 'Name: stand-ins\nVersion: 0\n' > stand_ins-0.dist-info/METADATA
printf '[vllm.general_plugins]\nstand_ins = sitecustomize:stand_in_for_triton\n' > stand_ins-0.dist-info/entry_points.txt
