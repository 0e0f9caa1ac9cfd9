#!/usr/bin/env bash
# Builds Horovod from its source package on PyPI for the torch in this environment, and installs it.
#   scripts/install-horovod.sh                      for the python on PATH
#   PYTHON=venv/bin/python scripts/install-horovod.sh
# It needs CMake 3 and a C++20 compiler, and takes about 6 minutes on two cores. The wheel is kept in
# ~/.cache/loftnn. The build is for Gloo on CPUs; for GPUs, set HOROVOD_GPU_OPERATIONS=NCCL.
set -euo pipefail

version=0.28.1
python=${PYTHON:-python3}
for tool in cmake c++ make; do
    command -v "$tool" >/dev/null || { echo "Horovod's build needs $tool. Install it." >&2; exit 1; }
done
target=$("$python" -c 'import sys, torch; print(f"{sys.implementation.cache_tag}-{torch.__version__}")')
cache=${LOFTNN_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/loftnn}
wheels=$cache/horovod-$version-$target-$(uname -m)${HOROVOD_GPU_OPERATIONS:+-$HOROVOD_GPU_OPERATIONS}

if ! compgen -G "$wheels/*.whl" >/dev/null; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    "$python" -m pip install --quiet setuptools wheel packaging
    "$python" -m pip download --quiet --no-deps --no-binary horovod --no-build-isolation \
        --dest "$work" "horovod==$version"
    tar -xzf "$work"/horovod-*.tar.gz -C "$work" --strip-components=1

    # Its last release is older than the C++ standard that torch's headers need.
    raise() { sed -i -E "s/(CMAKE_CXX_STANDARD |-std=(c|gnu)\+\+)1[147]/\1$1/" "${@:2}"; }
    raise 17 "$work/CMakeLists.txt" "$work/third_party/gloo/CMakeLists.txt"
    raise 20 "$work/horovod/torch/CMakeLists.txt"
    if [ -z "${HOROVOD_GPU_OPERATIONS:-}" ]; then  # also beside a CUDA build of torch
        sed -i '/^string(TOUPPER .* Pytorch_CUDA)/a set(Pytorch_CUDA FALSE)' \
            "$work/cmake/Modules/FindPytorch.cmake"
    fi
    # Debug symbols would take a good part of the time.
    sed -i '/^project(/a set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG")' "$work/CMakeLists.txt"

    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 \
        HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 MAKEFLAGS="-j$(nproc)" \
        "$python" -m pip wheel --no-deps --no-build-isolation --wheel-dir "$work/built" "$work"
    mkdir -p "$wheels"
    mv "$work"/built/*.whl "$wheels"
fi
"$python" -m pip uninstall --quiet --yes horovod 2>/dev/null  # it may be built for another torch
"$python" -m pip install --quiet "$wheels"/*.whl
