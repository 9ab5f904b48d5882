#!/usr/bin/env bash
# Train under torchrun: NGPU=8 ./run_llama_train.sh --job.config_file llama3_8b.toml. --help lists every key.
set -euo pipefail
ROOT=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
source "$ROOT/scripts/find_python.sh"
find_python requirements.txt
# Without this, a tokenize.py or random.py in the working directory would hide the standard library's.
export PYTHONSAFEPATH=1
exec "$PYTHON" -m torchtitan_mini train "$@"
