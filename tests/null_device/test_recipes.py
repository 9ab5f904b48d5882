"""The files that `init` writes for real sizes must rehearse with no fault."""

import subprocess
import sys

import pytest
from rehearsal.command import ROOT
from rehearsal.run import rehearse

RUNS = [("10M", "qwen3", 1), ("150M", "qwen3", 8), ("1B", "qwen3", 8), ("8B", "qwen3", 64), ("7B", "qwen3_moe", 8)]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("size", "family", "gpus"), RUNS)
def test_a_file_from_init_rehearses(size, family, gpus, card, tmp_path):
    file = tmp_path / "run.toml"
    flags = f"--data builtin --size {size} --family {family} --gpus {gpus} --card {card.name}".split()
    subprocess.run([sys.executable, "-m", "torchtitan_mini", "init", file, *flags], cwd=ROOT, check=True)
    (report,) = rehearse([f"--job.config_file={file}"], card, gpus)
    assert not report.faults, report.crash
