"""`fit` recovers a known law, from runs or from a table however that was saved."""

import numpy as np
import pytest
from fit_coverage import TRUTH, measure, true_loss
from scipy.optimize import least_squares
from scipy.special import huber
from support.experiments import command, command_json, write_run

from torchtitan_mini.experiments.fit import read_ladder
from torchtitan_mini.experiments.loss_table import read_loss_table
from torchtitan_mini.experiments.scaling_law import Point, fit_law
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.utils.amounts import format_amount
from torchtitan_mini.utils.errors import UserError

RUNS = [(size, ratio * size) for size in (20_000_000, 60_000_000, 200_000_000, 600_000_000) for ratio in (5, 20, 80)]


def write_table(file, runs=RUNS):
    file.write_text("parameters,tokens,loss\n" + "".join(f"{n},{d},{true_loss(n, d)}\n" for n, d in runs))
    return file


def test_a_table_without_noise_gives_its_law_and_the_best_size_for_a_budget(tmp_path):
    flags = [write_table(tmp_path / "runs.csv"), "--predict", "7B:1.4e11", "--budget", "1e22"]
    report = command_json("fit", *flags, "--plot", tmp_path / "law.png")
    assert {name: report[name] for name in TRUTH} == pytest.approx(TRUTH, rel=1e-4)
    (prediction,) = report["predictions"]
    assert [prediction[key] for key in ("low", "loss", "high")] == pytest.approx([true_loss(7e9, 1.4e11)] * 3, rel=1e-4)
    assert prediction["times_the_largest"]["flops"] == pytest.approx(7e9 * 1.4e11 / (6e8 * 4.8e10))
    sizes = np.geomspace(1e9, 1e11, 10_000)
    assert report["budget"]["parameters"] == pytest.approx(sizes[true_loss(sizes, 1e22 / 6 / sizes).argmin()], rel=1e-3)
    assert [(run["parameters"], run["tokens"]) for run in report["held_out"]] == RUNS[-2:]
    assert report["notes"] == []
    assert "34 x FLOPs" in command("fit", *flags)
    assert (tmp_path / "law.png").read_bytes().startswith(b"\x89PNG")


def test_a_long_table_gives_a_short_report(tmp_path):
    runs = [(size * 10**7, length * 1_000_000_007 + size) for size in range(1, 13) for length in range(1, 11)]
    table = write_table(tmp_path / "runs.csv", runs)
    table.write_text(table.read_text().replace("loss", "loss,status") + ",,,failed\n" * 30)
    lines = command("fit", table, "--plot", tmp_path / "law.png").splitlines()
    assert len(lines) < 40
    assert "These are 20 of 24, which it misses by 0.00% on average and by 0.00% at most" in lines[-3]
    assert lines[-1].endswith("140, 141 and 10 more.")


def test_a_best_size_that_noise_decides_is_called_undetermined(tmp_path):
    noise = np.random.default_rng(0).normal(1, 0.02, len(RUNS))
    rows = [f"{n},{d},{true_loss(1e9, d) * factor}\n" for (n, d), factor in zip(RUNS, noise, strict=True)]
    (tmp_path / "runs.csv").write_text("parameters,tokens,loss\n" + "".join(rows))
    text = command("fit", tmp_path / "runs.csv", "--budget", "1e22")
    assert "do not determine the best size" in text and "The best run" not in text


def test_the_largest_runs_are_predicted_without_having_been_seen(tmp_path):
    table = write_table(tmp_path / "runs.csv", RUNS[:-1])
    table.write_text(table.read_text() + f"{RUNS[-1][0]},{RUNS[-1][1]},{true_loss(*RUNS[-1]) * 1.25}\n")
    assert command_json("fit", table)["held_out"][-1]["error"] == pytest.approx(-0.2, abs=1e-4)


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_fit_is_as_good_as_scipys_from_the_true_law():
    random = np.random.default_rng(0)
    sizes, tokens = np.array(RUNS, dtype=float).T
    for _ in range(5):
        losses = true_loss(sizes, tokens) * np.exp(random.normal(0, 0.005, len(RUNS)))

        def residuals(constants, losses=losses):
            e, a, b, alpha, beta = np.exp(constants)
            return np.log((e + a / sizes**alpha + b / tokens**beta) / losses)

        reference = least_squares(residuals, np.log(list(TRUTH.values())), loss="huber", f_scale=1e-3)
        law = fit_law(list(map(Point, sizes, tokens, losses)), resamples=0).constants()
        assert huber(1e-3, residuals(np.log([law[name].value for name in TRUTH]))).sum() <= reference.cost * 1.001


@pytest.mark.slow
def test_the_intervals_cover_the_truth_about_nine_times_in_ten():
    row = measure(4, (5, 20, 80), noise=0.003, trials=60)
    assert 80 <= int(row["prediction covered"].rstrip("%")) <= 98


def test_of_runs_only_the_finished_and_best_tuned_are_fitted(tmp_path):
    for index, (size, tokens) in enumerate(RUNS):
        settings = {"model.n_layers": index + 1, "training.seq_len": 48, "model.tokenizer_path": "our tokenizer.model"}
        facts = {"parameters": size, "tokens": tokens}
        write_run(tmp_path / f"good-{index}", [9, true_loss(size, tokens)], settings, **facts)
        if index < 4:
            write_run(tmp_path / f"bad-{index}", [9], settings | {"optimizer.lr": 1e-6}, **facts)
            write_run(tmp_path / f"stopped-{index}", [1], settings | {"optimizer.lr": 1.0}, status="stopped", **facts)
    report = command_json("fit", tmp_path)
    assert {name: report[name] for name in TRUTH} == pytest.approx(TRUTH, rel=1e-4)
    assert report["runs"] == 12 and "stopped-3 (stopped)" in report["notes"][0]
    assert any(note.endswith("give `init` --seq-len 48 --tokenizer 'our tokenizer.model'") for note in report["notes"])

    summary = RunFolder(tmp_path / "good-11").summary() | {"non_embedding_parameters": 5e8, "parameters": 7e8}
    summary["data"]["training"][0]["text"] = "code"
    RunFolder(tmp_path / "good-11").write_summary(summary | {"tokens": 2 * summary["tokens"]})
    ladder = read_ladder([tmp_path])
    assert (7e8, RUNS[-1][1], true_loss(*RUNS[-1])) in ladder.points
    assert "fit each mix by itself" in ladder.notes[-3] and "700M, of which 500M" in ladder.notes[-2]
    # Twice the width has eight times the blocks' parameters, and twice the embedding's.
    assert ladder.non_embedding_parameters(8 * 5e8 + 2 * 2e8) == 8 * 5e8
    size = command_json("fit", tmp_path, "--budget", "1e22")["budget"]["non_embedding_parameters"]
    assert f"--size {format_amount(size)} --tokens" in command("fit", tmp_path, "--budget", "1e22")


def test_a_mistyped_table_is_named(tmp_path):
    with pytest.raises(UserError, match=r"more\.csv: does not exist"):
        command("fit", write_table(tmp_path / "runs.csv"), tmp_path / "more.csv")


@pytest.mark.parametrize(
    ("runs", "flags", "message"),
    [
        (RUNS[::3], [], "at least 6 runs"),
        ([(10**6, 10**n) for n in range(4, 12)], [], "3 model sizes, and has 1"),
        ([(10**n, 10**9) for n in range(4, 12)], [], "3 token counts, and has 1"),
        ([(10**n, 20 * 10**n) for n in range(4, 12)], ["--budget", "1e25"], "same tokens per parameter"),
    ],
)
def test_a_ladder_that_cannot_determine_the_law_is_refused(tmp_path, runs, flags, message):
    with pytest.raises(UserError, match=message):
        command("fit", write_table(tmp_path / "runs.csv", runs), *flags)


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbfParameters, Tokens ,LOSS,\r\n"125,000","2,500,000.00",3.125,\r\n,,,\r\n',
        b"sep=;\nL\xe4ufe;;\nparameters;tokens;loss\n125.000;2,50E+06;3,125\n",
        b"name;loss;tokens;parameters\rcaf\xe9;3,125;2\xa0500\xa0000;125 000\r",
        b"name,parameters,tokens,loss\nsmall,125000,2500000,3.125\nTotal,125000,2500000,3.125\n",
        "parameters\ttokens\tloss\tstatus\n125K\t2.5M\t3.125\tfinished\n1M\t1M\t\tstopped\n".encode("utf-16"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "runs.csv").write_bytes(content)
    assert read_loss_table(tmp_path / "runs.csv")[0] == [(125_000, 2_500_000, 3.125)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("parameters,tokens\n1000,1000\n", "has the columns"),
        ("parameters,tokens,loss\n1000,1000,nan\n", "line 2: loss should be a positive number"),
        ("parameters,tokens,loss\n\n1.5,1000,3\n", "line 3: parameters should be the whole count"),
        ("parameters,tokens,loss\n1000,1000,3,25\n", "line 2: has more cells"),
        pytest.param("parameters,tokens,loss\n" + "1K,1K,3\n" * 10_001, "has over 10,000 rows", id="long"),
        ("PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "runs.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_loss_table(tmp_path / "runs.csv")
