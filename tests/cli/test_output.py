"""Output that cannot be written gives one clear line, and no traceback."""

import os
import subprocess
import sys

import pytest
from support.experiments import write_run
from support.ranks import ROOT, TIMEOUT_SECONDS

from torchtitan_mini.launch.failures import ErrorReport
from torchtitan_mini.runtime.inherited import REPORT_VARIABLE

needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
RANK_THAT_LOGS = """
from torchtitan_mini.launch.worker import run_as_process
run_as_process(lambda: print("step 1", flush=True))
"""


def python(*arguments, stdout, stderr=subprocess.PIPE, variables=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""} | (variables or {})
    program = [sys.executable, *arguments]
    return subprocess.run(program, stdout=stdout, stderr=stderr, env=environment, text=True, timeout=TIMEOUT_SECONDS)


@needs_full_device
def test_a_table_that_is_sent_to_a_full_disk_fails_with_one_line(tmp_path):
    with open("/dev/full", "w") as full:
        result = python("-m", "torchtitan_mini", "compare", write_run(tmp_path / "run", [3]), "--csv", stdout=full)
    assert (result.returncode, result.stderr) == (1, "Error: could not write the output: No space left on device\n")


def test_a_reader_that_leaves_early_ends_the_command_quietly(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        result = python("-m", "torchtitan_mini", "compare", write_run(tmp_path / "run", [3]), stdout=pipe)
    assert (result.returncode, result.stderr) == (141, "")


@needs_full_device
def test_a_rank_whose_log_is_on_a_full_disk_still_reports_to_its_sweep(tmp_path):
    with open("/dev/full", "w") as full:
        result = python("-c", RANK_THAT_LOGS, stdout=full, stderr=full, variables={REPORT_VARIABLE: tmp_path / "error"})
    assert result.returncode == 1
    message = ErrorReport.read(tmp_path / "error").message
    assert message == "Error: rank 0 could not write its files or its log: No space left on device"
