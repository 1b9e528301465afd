#!/bin/sh
# Writes the sdist and the manylinux wheel to dist/. Usage: build_wheel.sh <jobs>, with .venv active.
set -eu
unrepaired=$(mktemp -d)
trap 'rm -rf "$unrepaired"' EXIT

# The build folder is kept, so that only what has changed is compiled again.
CMAKE_GENERATOR="Unix Makefiles" CMAKE_BUILD_PARALLEL_LEVEL=$1 \
  python -m build --sdist --wheel --no-isolation --outdir "$unrepaired" \
  -C build-dir=build/manylinux -C cmake.toolchain-file="$PWD/cmake/manylinux.cmake" \
  -C cmake.define.HYPERFUSE_CUDA=ON -C cmake.define.HYPERFUSE_CUDA_ARCHITECTURES=all

# This fails if a symbol is too new for the platform. torch's libraries are loaded before ours.
PATH=$PATH:$PWD/build/toolchain/compilers/bin python -m auditwheel repair "$unrepaired"/*.whl \
  --plat manylinux_2_28_x86_64 --only-plat --exclude 'libtorch*.so' --wheel-dir dist
sdist=$(basename "$unrepaired"/*.tar.gz)
mv "$unrepaired/$sdist" dist
python -m twine check --strict "dist/$sdist" "dist/${sdist%.tar.gz}"-*.whl
