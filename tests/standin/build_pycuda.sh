#!/usr/bin/env bash
# Compiles the real pycuda into FOLDER, for the tests to run over the stand-in driver. No CUDA toolkit is needed:
# the headers come from NVIDIA's wheels, and cuRAND, which the tests never call, is left unlinked.
#
#   build_pycuda.sh PYTHON FOLDER
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
"$1" -m venv "$scratch/venv"
python=$scratch/venv/bin/python

"$python" -m pip install --quiet --no-deps --target "$scratch" \
  "nvidia-cuda-runtime>=13,<14" "nvidia-cuda-crt>=13,<14" "nvidia-cuda-profiler-api>=13,<14" "nvidia-curand>=10.4,<11"
cc -shared -fPIC -Wl,-soname,libcuda.so.1 "$(dirname "$0")/libcuda.c" -o "$scratch/libcuda.so" -ldl
ar rc "$scratch/libcurand.a"
printf '#!/bin/sh\nexec g++ "$@" -O0 -g0 -Wl,-z,lazy\n' >"$scratch/g++" # quick to compile, and binds only the calls that are made
chmod +x "$scratch/g++"

CC="$scratch/g++" CXX="$scratch/g++" LIBRARY_PATH="$scratch" CPATH="$scratch/nvidia/cu13/include" \
  "$python" -m pip install --quiet --no-deps --no-cache-dir --upgrade --target "$2" pycuda
