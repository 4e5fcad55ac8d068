#!/usr/bin/env bash
# Runs the tests of an unpacked archive. Arguments go to pytest: -m gpu picks those on the GPU.
set -euo pipefail
cd "$(dirname "$0")"
build/bin/runtime_tests --gtest_brief=1
exec "${PYTHON:-python3}" -m pytest -q -p no:benchmark "$@"
