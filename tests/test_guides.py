"""These tests run the guides' commands, compare what they print with what the guides show, and follow every link.

Each ```bash block of a guide runs, in order, in one empty folder. The lines of a ```text block must appear in the
output of the last command before it. There `...` stands for anything, and the guides use it for all timings.
A ```bash not-run block needs a cluster, so only its keys are checked.

CI shrinks the runs as SMALLER says. It compares the words but not the figures, and passes over ```text sample blocks.
The exhaustive test runs each guide at full size, and compares every block and every figure. The guides train on text
from Python's standard library, so on another Python than the one that the first guide names, it compares as CI does.

With GUIDES_RENEW=1, the exhaustive test writes the real figures into the guides, and redraws their pictures. Read the
diff, since the sentences around the figures may no longer hold. A line whose words have changed has to be edited first.

To save time, a block of plain commands forks from a process that has torch imported. With GUIDES_AS_WRITTEN=1, every
block runs in bash, with the `python` and `torchtitan-mini` on PATH, which is how to try a wheel.
"""

import logging
import math
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from support import guide_pictures
from support.ranks import NO_GPUS, ROOT, TIMEOUT_SECONDS, free_port, on_ranks

from torchtitan_mini import cli
from torchtitan_mini.cli import rank as rank_program
from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.launch import gradient_check
from torchtitan_mini.launch.phases import NEXT_PHASE
from torchtitan_mini.parallel.layout import Layout
from torchtitan_mini.runtime.inherited import STARTS_VARIABLE
from torchtitan_mini.utils.console import start_logging

AS_WRITTEN = os.environ.get("GUIDES_AS_WRITTEN") == "1"
RENEW = os.environ.get("GUIDES_RENEW") == "1"
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FIGURE = r"(?<![\d.])[-+]?\d(?:[\d,.]*\d)?(?:e[-+]\d+)?[KMB]?(?!\d)"
CUT = r"(\s*\.\.\.\s*)"
# Another processor rounds differently, and training lets that grow. Whole numbers have to be equal.
TOLERANCE = 0.01
# Rounding also tips a router's choices, which moves the experts' loads by a few per cent.
SPARSE_TOLERANCE = 0.05
# Smaller figures are themselves errors of rounding, as in the output of `check`.
ABSOLUTE_TOLERANCE = 1e-6

SHORT = {"seq_len = 128": "seq_len = 16"}
THIN = {"dim = 64": "dim = 32", "n_layers = 2": "n_layers = 1"}
SMALL_HOLDOUT = {"holdout = 0.002": "holdout = 0.0001"}
SMALLER = {
    "first-model": {"[a-z]*.py": "a*.py", "200K": "2K", "150M": "1M"},
    "continue-a-model": {},
    "experiments": {"[a-b]*.py": "ab*.py", "--seq-len 32": "--seq-len 128"}
    | {"25K,50K,100K": "1K,2K,3K", "-25K": "-1K", "200K": "4K"},
    "start-from-a-model": {
        "seq_len = 64": "seq_len = 16",
        "dim = 128": "dim = 32",
        "n_layers = 4": "n_layers = 1",
        "= 2048": "= 256",
        "49154": "259",
    },
    # An eighth of every count of tokens, so that the phases start at the same steps.
    "phases": SHORT
    | {f'"{count}K"': str(count * 125) for count in (20, 50, 100, 300, 400)}
    | {"holdout = 0.02": "holdout = 0.001"},
    "sparse-model": SHORT | SMALL_HOLDOUT | THIN,
    "own-architecture": SHORT | SMALL_HOLDOUT | THIN,
    "cluster": {},
    # Shorter sequences are too noisy for the guard to tell the spike.
    "loss-spikes": THIN,
    "make-it-fast": SHORT,
}
DOWNLOADING = ("continue-a-model", "start-from-a-model")
CHECKED_LAYOUTS = [Layout(shard=4), Layout(shard=2, context=2)]
# A folder of this name is read in place of the hub's model.
TINY_PUBLISHED_MODEL = """\
torchtitan-mini train --job.dump_folder tiny --model.dim 32 --model.n_layers 1 --model.n_heads 2 --training.steps 2 \
    --training.seq_len 128 --checkpoint.enable
torchtitan-mini export tiny HuggingFaceTB/SmolLM2-135M
"""


def words_of(line):
    """Return the words that bash makes of a line, with its braces expanded."""
    return subprocess.check_output(["bash", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()


def commands_in(script):
    """Return each line's variables and arguments, or None unless every line is a plain call of the program."""
    lines = script.replace("\\\n", " ").splitlines()
    calls = [re.fullmatch(r"((?:\w+=\S+ )*)torchtitan-mini ([^|&;<>$*]*)", line) for line in lines]
    if not all(calls):
        return None
    return [(dict(word.split("=") for word in call[1].split()), words_of(call[2])) for call in calls]


def in_bash(script, folder, transcript, environment):
    with transcript.open("a") as output:
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-e", "-c", script], stdin=subprocess.DEVNULL, **options)
    try:
        return shell.wait(TIMEOUT_SECONDS)
    finally:
        with suppress(ProcessLookupError):  # What a failed block has left in the background.
            os.killpg(shell.pid, signal.SIGKILL)


def in_forks(commands, folder, transcript, layouts):
    for variables, argv in commands:
        ranks = int(variables.get("NGPU", 1))
        starts = 0
        while (status := on_ranks(ranks, _command, argv, folder, transcript, starts, layouts)[0]) == NEXT_PHASE:
            starts += 1
        if status:
            return status
    return 0


def _command(argv, folder, transcript, earlier_starts, layouts):
    import torch.multiprocessing

    os.chdir(folder)
    sys.stdout = sys.stderr = transcript.open("a", buffering=1, encoding="utf-8")
    if argv[0] == "train":
        if earlier_starts:
            os.environ[STARTS_VARIABLE] = str(earlier_starts)
        start_logging(os.environ["RANK"] == "0")
        return rank_program.run_phase(argv[1:])
    if argv[0] == "check":
        logging.disable(logging.INFO)  # Its ranks would inherit the log, which they do not when they are spawned.
        gradient_check.LAYOUTS = layouts
        torch.multiprocessing.spawn = partial(torch.multiprocessing.start_processes, start_method="fork")
    sys.argv = ["torchtitan-mini", *argv]
    try:
        cli.main()
    except SystemExit as stop:
        print(stop.code)
        return stop.code
    return 0


def run_blocks(blocks, tmp_path, layouts):
    """Run the bash blocks in tmp_path/"empty". Yield each text block, with the output of the command before it."""
    folder = tmp_path / "empty"
    folder.mkdir()
    environment = os.environ | NO_GPUS | {"MASTER_PORT": free_port()}
    if not AS_WRITTEN:
        program = tmp_path / "torchtitan-mini"
        program.write_text('#!/bin/sh\nexec python -m torchtitan_mini "$@"\n')
        program.chmod(0o755)
        environment["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{environment['PATH']}"
        environment["PYTHONPATH"] = str(ROOT)

    for index, (kind, text) in enumerate(blocks):
        if kind == "bash":
            transcript = tmp_path / f"block-{index}.log"
            commands = commands_in(text)
            if commands and not AS_WRITTEN:
                status = in_forks(commands, folder, transcript, layouts)
            else:
                status = in_bash(text, folder, transcript, environment)
            output = transcript.read_text("utf-8", errors="replace")
            should_fail = any("WRONG" in shown for _, shown in blocks[index + 1 : index + 2])
            assert bool(status) == should_fail, f"{text}\n{output}"
        elif kind.startswith("text"):
            yield kind, text, output


def pattern_of(piece):
    """Return a pattern for this text with any spacing, and with any figures but the numbers of steps."""
    pattern = ""
    for part in re.split(rf"(\s+|[Ss]tep:?[ -]+\d+|{FIGURE})", piece):
        if part.isspace():
            pattern += r"\s+"
        elif re.fullmatch(FIGURE, part):
            pattern += FIGURE
        elif part[-1:].isdigit():
            pattern += re.escape(part) + r"\b"
        else:
            pattern += re.escape(part)
    return pattern


def agree(shown, printed, tolerance):
    if "." not in shown or shown[-1].isalpha() or printed[-1].isalpha():
        return shown == printed
    values = [float(figure.replace(",", "")) for figure in (shown, printed)]
    return math.isclose(*values, rel_tol=tolerance, abs_tol=ABSOLUTE_TOLERANCE)


def wrong_figures(shown, printed, tolerance=TOLERANCE):
    pairs = zip(re.findall(FIGURE, shown), re.findall(FIGURE, printed), strict=True)
    return [pair for pair in pairs if pair[0] != pair[1] and not agree(*pair, tolerance)]


def as_printed(shown, output):
    """Return the shown block with the output's figures. Its lines have to appear there in their order."""
    lines = []
    position = 0
    for line in shown.splitlines():
        if not line.strip(". "):
            lines.append(line)
            continue
        indent = line.removesuffix(line.lstrip())
        parts = re.split(CUT, line.strip())
        pattern = re.compile(".*?".join(f"({pattern_of(piece)})" for piece in parts[::2]))
        candidates = []
        for found in pattern.finditer(output, position):
            parts[::2] = found.groups()
            printed = indent + "".join(parts)
            candidates.append((len(wrong_figures(line, printed)), found.end(), printed))
        assert candidates, f"This line is missing: {line}\n{output}"
        # Lines may differ only in their figures, as the rows of a table do.
        _, position, printed = min(candidates)
        lines.append(printed)
    return "".join(f"{line}\n" for line in lines)


def renew(guide, printed, folder):
    """Replace the guide's text blocks by the printed ones, and its pictures by those of the runs in the folder."""
    remaining = iter(printed)

    def renewed(block):
        return f"```{block[1]}\n{next(remaining)}```" if block[1].startswith("text") else block[0]

    guide.write_text(FENCE.sub(renewed, guide.read_text()))
    for picture in folder.glob("*.png"):
        shutil.copy(picture, guide.with_name(f"{guide.stem}-{picture.name}"))
    guide_pictures.draw(guide, folder)


def python_of_the_figures():
    return re.search(r"Python (3\.\d+\.\d+)", (ROOT / "docs/guides/first-model.md").read_text())[1]


@pytest.fixture
def blocks(guide, request):
    """Return the guide's fenced blocks, and make the bucket that it writes to on a local server."""
    found = FENCE.findall(guide.read_text())
    if guide.stem == "cluster":
        bucket = uuid.uuid4().hex  # Both tests of this guide may use one server.
        request.getfixturevalue("s3").client.create_bucket(Bucket=bucket)
        return [
            (kind, text.replace("s3://bucket", f"s3://{bucket}") if kind == "bash" else text) for kind, text in found
        ]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guides_commands_run_and_print_the_words_that_it_shows(guide, blocks, tmp_path):
    for old, new in SMALLER[guide.stem].items():
        assert any(old in text for kind, text in blocks if kind == "bash"), f"{old} is no longer in the guide"
        blocks = [(kind, text.replace(old, new) if kind == "bash" else text) for kind, text in blocks]
    if guide.stem in DOWNLOADING:
        blocks.insert(0, ("bash", TINY_PUBLISHED_MODEL))
    for kind, shown, output in run_blocks(blocks, tmp_path, CHECKED_LAYOUTS):
        if kind == "text":
            as_printed(shown, output)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "guide",
    [pytest.param(guide, marks=[pytest.mark.network] if guide.stem in DOWNLOADING else []) for guide in GUIDES],
    ids=lambda guide: guide.stem,
)
def test_a_guide_at_full_size_prints_the_figures_that_it_shows(guide, blocks, tmp_path):
    python = python_of_the_figures()
    is_same_text = platform.python_version() == python
    assert is_same_text or not RENEW, "Name this Python in first-model.md, and then renew all guides"
    results = list(run_blocks(blocks, tmp_path, gradient_check.LAYOUTS))
    if not is_same_text:
        for kind, shown, output in results:
            if kind == "text":
                as_printed(shown, output)
        pytest.skip(f"The commands ran and printed the right words, but the figures are those of Python {python}")

    shown = [text for _, text, _ in results]
    printed = [as_printed(text, output) for _, text, output in results]
    if RENEW:
        renew(guide, printed, tmp_path / "empty")
    else:
        tolerance = SPARSE_TOLERANCE if guide.stem == "sparse-model" else TOLERANCE
        assert wrong_figures("".join(shown), "".join(printed), tolerance) == []


def test_a_shown_block_is_renewed_from_the_output_and_its_wrong_figures_are_found():
    output = "INFO - step: 10  loss: 3.1000\nstep: 20  loss: 12.5000  wps: 9,100  tokens: 2,048  error: -1.50%\n"
    shown = "...\n  step: 20  loss: 12.4900  ...  tokens: 2,047  error: +1.50%\n"
    printed = as_printed(shown, output)
    assert printed == "...\n  step: 20  loss: 12.5000  ...  tokens: 2,048  error: -1.50%\n"
    assert wrong_figures(shown, printed) == [("2,047", "2,048"), ("+1.50", "-1.50")]
    assert wrong_figures("loss: 12.3000", "loss: 12.5000") == [("12.3000", "12.5000")]
    for absent in ("step: 2 ...", "step: 30  loss: 3.1000", "step: 20 ...\nstep: 10 ...", "step: 10  lr: 3.1000"):
        with pytest.raises(AssertionError, match="is missing"):
            as_printed(absent, output)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_all_shown_output_follows_a_command_and_commands_that_are_not_run_have_real_keys(guide):
    blocks = FENCE.findall(guide.read_text())
    for before, (kind, text) in zip([("", ""), *blocks], blocks, strict=False):
        assert kind in ("bash", "text", "bash not-run", "text sample", "toml")
        assert kind != "text" or before[0] == "bash"
        assert kind != "text sample" or before[0] in ("bash", "text")
        if kind == "bash not-run":
            text = text.replace("\\\n", " ")
            keys = re.findall(r"--(?!job\.config_file)(\w+\.[\w.]+)(?: +([^-\s]\S*))?", text)
            assert config_from_flags([f"--{key}={value or 'true'}" for key, value in keys])[1] == []


def anchors_of(page):
    """As GitHub makes them from the headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE):
        name = re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        anchors.add(next(filter(lambda free: free not in anchors, [name, *(f"{name}-{n}" for n in range(1, 99))])))
    return anchors


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)\s]+)\)", FENCE.sub("", page.read_text()))
        if "://" not in link
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert links and broken == []


@pytest.mark.slow
def test_the_readmes_commands_lead_from_data_to_a_model_that_transformers_loads(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from transformers import AutoModelForCausalLM

    (script,) = (text for kind, text in FENCE.findall((ROOT / "README.md").read_text()) if kind == "bash")
    viewer = re.search(r"^tensorboard --logdir (\S+)\n", script, re.MULTILINE)
    script = script.replace(viewer[0], "").replace("--gpu-hours 100 --price 2.50", "--size 20K --tokens 2K")
    corpus = f"mkdir corpus && cp {shlex.quote(str(ROOT / 'CHANGELOG.md'))} corpus/text.txt"
    assert not list(run_blocks([("bash", corpus), ("bash", script)], tmp_path, CHECKED_LAYOUTS))

    (events,) = (tmp_path / "empty" / viewer[1]).rglob("events.*")
    assert EventAccumulator(str(events)).Reload().Tags()["scalars"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "empty/my-model").lm_head.weight.any()
