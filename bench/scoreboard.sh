#!/usr/bin/env bash
# Prints the scoreboard's runs that docs/performance.csv holds. It needs a GPU, FA3 and fla-core.
set -euo pipefail
cd "$(dirname "$0")/.."

export PYTHONPATH=python${PYTHONPATH:+:$PYTHONPATH}
run() { "${PYTHON:-python3}" bench/scoreboard.py "$@"; }

run attnc,cudnn,fa3,attnc_deterministic dense
run attnc,cudnn,fa3 other
run attnc,flex,fa3 flex wide
run attnc,attnc_1gib,cudnn d256_{1,4,16}k_{full,causal} d192_4k_causal d256_6143_full_gqa2
run attnc_mma,fa2 d{64,128}_{1,4,16}k_{full,causal}
"${PYTHON:-python3}" bench/eight_bits.py
"${PYTHON:-python3}" bench/serving.py serving related
run attnc,cudnn offsets
"${PYTHON:-python3}" bench/sparse.py sparse sparse_related --lines attnc,attnc_dense,fa3,fla
"${PYTHON:-python3}" bench/model_calls.py
"${PYTHON:-python3}" bench/model_calls.py flux_4608 llama_8k --lines attnc,cudnn --busy 8
"${PYTHON:-python3}" bench/beyond_softmax.py
