#!/usr/bin/env bash
# Runs the tests that use PyTorch against the newest supported releases, after a build.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=build/venv-newest

scripts/venv.sh "$venv" newest
# These use PyTorch only to make inputs for the kernels, which none of its releases changes.
kernels='chosen_keys|float8|invariance|quantize|row_sums|scaled_rows|wide|work_list|_bench'
mapfile -t files < <(grep -lE 'import torch|from torch|importorskip\("torch' test/python/test_*.py |
  grep -vE "($kernels)\.py")
exec "$venv/bin/python" -m pytest -q -n auto --maxprocesses 8 "${files[@]}" "$@"
