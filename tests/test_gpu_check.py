import os
import subprocess
import sys

import pytest
from ranks import ROOT

SIGN_OF_A_RESULT = {
    "tests": " passed",
    "speed_1b": "| True | fused |",
    "speed_8b_width": "| True | foreach |",
    "float8": "| all-gather |",
    "masking": "| masked |",
    "sharded_8b": "shard=8",
    "sharded_70b": "shard=8, context=1, tensor=8",
    "plan": "| llama3_70b | 64 | False |",
    "peer_1b": "| plain transformers loop",
    "peer_8b_width": "| plain transformers loop",
}


@pytest.mark.slow
@pytest.mark.parametrize("part", SIGN_OF_A_RESULT)
def test_each_part_runs_in_its_tiny_form(part):
    command = [sys.executable, ROOT / "benchmarks" / "gpu_check.py", part, "--tiny"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert SIGN_OF_A_RESULT[part] in done.stdout
