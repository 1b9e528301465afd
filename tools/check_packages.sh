#!/bin/sh
# Installs what `make wheel` has built outside the checkout, and runs programs on it.
# Usage: check_packages.sh, with .venv active.
set -eu
checkout=$PWD
version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' python/hyperfuse/__init__.py)
sysroot=$checkout/build/toolchain/compilers/x86_64-conda-linux-gnu/sysroot
runtime=$checkout/build/toolchain/runtime/lib
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
cd "$outside"

echo "The CMake package"
cmake --install "$checkout/build/manylinux" --prefix prefix >/dev/null
cmake -S "$checkout/examples/cpp" -B example -DCMAKE_PREFIX_PATH="$outside/prefix"
cmake --build example
example/example

echo "The sdist has every source"
tar -xzf "$checkout/dist/hyperfuse-$version.tar.gz"
for part in CMakeLists.txt pyproject.toml bindings cmake include python src; do
  diff -r -x __pycache__ -x _kernels.so "$checkout/$part" "hyperfuse-$version/$part"
done

awk '/^```/ { is_code = $0 == "```python"; next } is_code' "$checkout/README.md" >readme.py
grep -q hyperfuse readme.py

# install <Python's version> <torch's requirement>
install() {
  echo "The wheel with Python $1 and $2"
  micromamba create --quiet --yes --channel conda-forge --prefix "$outside/$1" "python=$1"
  uv pip install --quiet --python "$1/bin/python" "$2" "$checkout/dist/hyperfuse-$version"-*.whl
}

# With an empty environment there is no compiler on the path, and no checkout.
run() {
  env -i PATH=/nowhere "$@" -m hyperfuse demo >demo.txt || { cat demo.txt; exit 1; }
  cat demo.txt
  grep -q "built back ends: .*cuda, sm90" demo.txt
  env -i PATH=/nowhere "$@" readme.py
}

install 3.14 torch
run 3.14/bin/python

# On the oldest system that the wheel claims: glibc 2.28's loader, and GCC 7's libstdc++.
install 3.10 'torch==2.10.*'
run LD_PRELOAD="$runtime/libstdc++.so.6" "$sysroot/lib64/ld-linux-x86-64.so.2" \
  --library-path "$sysroot/lib64:$runtime" "$outside/3.10/bin/python"
