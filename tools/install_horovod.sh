#!/bin/bash
# Installs Horovod (CPU, Gloo, TensorFlow only) for the given Python. The wheel is built once for
# each TensorFlow version, and kept in the user's cache.
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "${1:-python}")")
version=0.28.1
tag=$("$python" -c 'import sys, importlib.metadata as m; print(sys.implementation.cache_tag, m.version("tensorflow"), sep="-tf")')
cache=${XDG_CACHE_HOME:-$HOME/.cache}/martlet/horovod-$version-$tag

if ! compgen -G "$cache/*.whl" >/dev/null; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  export PATH=$(dirname "$python"):$PATH
  "$python" -m pip install --quiet setuptools wheel
  command -v cmake >/dev/null || "$python" -m pip install --quiet cmake
  "$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary horovod "horovod==$version"
  tar xf "horovod-$version.tar.gz"
  # This file's body is for GPUs only, and the XLA headers that it includes no longer compile.
  : >"horovod-$version/horovod/tensorflow/xla_mpi_ops.cc"
  # Horovod's own -O3 -g only makes the build slower: its time goes into the kernel's sockets.
  echo 'set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O1 -DNDEBUG -w" CACHE STRING "")' >flags.cmake
  echo "Building Horovod $version, which takes a few minutes."
  CMAKE_TOOLCHAIN_FILE=$work/flags.cmake CMAKE_POLICY_VERSION_MINIMUM=3.5 MAKEFLAGS=-j${JOBS:-$(nproc)} \
    HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_PYTORCH=1 \
    HOROVOD_WITHOUT_MXNET=1 "$python" -m pip wheel --quiet --no-build-isolation --no-deps "./horovod-$version"
  mkdir -p "$cache"
  wheel=$(echo horovod-*.whl)
  mv "$wheel" "$cache/partial" && mv "$cache/partial" "$cache/$wheel"
fi
"$python" -m pip install --quiet "$cache"/*.whl
