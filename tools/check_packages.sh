#!/bin/sh
# Installs the wheel and the CMake package outside the checkout, and runs a program on each. Both
# reuse what `make build` has compiled. Usage: check_packages.sh <build folder>, with .venv active.
set -eu
build=$(realpath "$1")
checkout=$PWD
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT

cmake --install "$build" --prefix "$outside/prefix"
cmake -S examples/cpp -B "$outside/example" -DCMAKE_PREFIX_PATH="$outside/prefix"
cmake --build "$outside/example"
"$outside/example/example"

CMAKE_GENERATOR="Unix Makefiles" python -m pip wheel --quiet --no-deps --no-build-isolation \
  --config-settings build-dir="$build" --wheel-dir "$outside" "$checkout"
cd "$outside"
python -m venv --without-pip clean
# It borrows torch and numpy, to spare their download. Paths from a .pth file bring no others along.
python -c "import sys; print(*(path for path in sys.path if path.endswith('-packages')), sep='\n')" \
  >"$(echo clean/lib/python*/site-packages)/borrowed.pth"
python -m pip --python clean/bin/python install --quiet --no-index hyperfuse-*.whl
clean/bin/python -c "import hyperfuse, sys; assert hyperfuse.__file__.startswith(sys.prefix)"
clean/bin/python -m hyperfuse demo
