#!/bin/sh
# Runs the tests of an unpacked `make pack` archive with this machine's python3, which needs torch,
# numpy, pytest and hypothesis. Arguments go to pytest.
set -eu
cd "$(dirname "$0")"
tests/core_tests --gtest_brief=1
PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" exec python3 -m pytest "$@"
