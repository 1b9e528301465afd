#!/bin/sh
# Builds replay.cpp against the torch and hyperfuse that $PYTHON imports. Usage: build_replay.sh <program>
set -eu
program=${1:?expected the name of the program to write}
[ ! -e "$program" ] || { echo "expected a new file, got $program" >&2; exit 2; }
folder_of() { "${PYTHON:-python3}" -c "import importlib.util as u; print(*u.find_spec('$1').submodule_search_locations)"; }
torch=$(folder_of torch)
hyperfuse=$(folder_of hyperfuse)

# No symbol of _kernels.so is used: loading it registers the operators. So the linker must keep it.
"${CXX:-c++}" -std=c++20 "$(dirname "$0")/replay.cpp" -o "$program" -isystem "$torch/include" \
  -L"$torch/lib" -Wl,-rpath,"$torch/lib" -Wl,--no-as-needed \
  -ltorch -ltorch_cpu -lc10 "$hyperfuse/_kernels.so"
