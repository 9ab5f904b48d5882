"""The earlier releases trained on all splits of a folder. Their runs go on so, and nothing new does."""

import json
import shutil
from pathlib import Path

import pytest
from support.corpora import jsonl, prose
from support.ecosystem import command
from support.ranks import flags, metrics
from support.runs import check_at_launch, run, run_until

from torchtitan_mini.data.legacy import upgraded_state
from torchtitan_mini.utils.errors import UserError

SETTINGS = {"job.config_file": "run.toml"}
ALL_THREE = ["test.jsonl", "train.jsonl", "validation.jsonl"]


@pytest.fixture(params=["0f381b0", "4eb6f5d"])
def unbroken(request, tmp_path, monkeypatch):
    """Never make these fixtures anew: users have such runs."""
    fixture = Path(__file__).parents[1] / "fixtures" / f"splits-{request.param}"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "old"))
    return json.loads(Path("unbroken-metrics.json").read_text())


def trained_files(settings):
    sources = check_at_launch(settings).training_data().sources.values()
    return [[path.name for path in source.files.found.paths] for source in sources]


def test_it_goes_on_to_its_losses_through_a_save_and_a_phase(unbroken):
    log = run_until(5, SETTINGS)
    assert "Changed since the checkpoint: compile" not in log
    assert "As when this run began, the set validation is also trained on" in log
    assert "2 files that a new run would leave out, such as test.jsonl" in log
    with open("run.toml", "a") as file:
        file.write('\n[[phases]]\nname = "later"\nstart_step = 8\nvalidation.freq = 10\n')
    run(SETTINGS | {"job.check_memory": False})
    for key, expected in unbroken.items():
        found = {str(row["step"]): row[key] for row in metrics("run", key)}
        assert {step: found[step] for step in expected} == pytest.approx(expected, rel=1e-5)
    shown = json.loads(command("inspect", *flags(SETTINGS), "--step", 1, "--json"))["sequences"]
    assert {Path(file).name for each in shown for file in each["files"]} - {"train.jsonl"}


def test_a_renamed_source_keeps_its_files_and_a_new_one_follows_todays_rules(unbroken):
    Path("corpus").rename("renamed")
    Path("new").mkdir()
    for seed, name in enumerate(ALL_THREE):
        Path("new", name).write_text(jsonl([prose(40, seed)]))
    settings = SETTINGS | {"validation.dataset_path": "renamed/validation.jsonl"}
    assert trained_files(settings | {"training.dataset_path": "renamed"}) == [ALL_THREE]

    text = Path("run.toml").read_text()
    sources = 'sources = [{dataset_path = "renamed"}, {dataset_path = "new"}]'
    Path("run.toml").write_text(text.replace('dataset_path = "corpus"\n', f"{sources}\n"))
    assert trained_files(settings) == [ALL_THREE, ["train.jsonl"]]
    with pytest.raises(UserError, match="is also trained on"):
        check_at_launch(settings | {"validation.dataset_path": "renamed/test.jsonl"})


def test_the_same_file_trains_on_the_train_split_in_a_new_run_or_once_that_is_named(unbroken):
    assert trained_files(SETTINGS | {"job.dump_folder": "fresh"}) == [["train.jsonl"]]
    named = SETTINGS | {"training.dataset_split": "train"}
    with pytest.raises(UserError, match="exclude_from_loading"):
        check_at_launch(named)
    assert trained_files(named | {"checkpoint.exclude_from_loading": "dataloader"}) == [["train.jsonl"]]


def test_the_sources_of_its_later_phases_and_its_sets_keep_the_earlier_rules():
    later = {"training": {"sources": [{"dataset_path": "/data/anneal"}]}, "validation": {"dataset": "owner/other"}}
    config = {"training.dataset_path": "/data/web", "validation.enable": True, "phases": [later]}
    config |= {"validation.sets": [{"name": "a", "dataset": "owner/name", "dataset_path": None}]}
    assert upgraded_state({"history": []}, {}, [config], 2)["readers"] == {
        "training on web": 2,
        "training on anneal": 2,
        "validation on name": 2,
        "validation on other": 2,
    }


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """It mixes a file and a stream of conversations."""
    fixture = Path(__file__).parents[1] / "fixtures" / "conversations-0f381b0"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "old"))


def batch_of_step_4(settings):
    shown = json.loads(command("inspect", *flags(settings), "--step", 4, "--json"))["sequences"]
    return [(each["input_ids"], each["labels"]) for each in shown]


@pytest.mark.slow
def test_a_run_on_conversations_goes_on_to_its_tokens_and_losses(tuned):
    shown = json.loads(Path("batch-of-step-4.json").read_text())["sequences"]
    expected = [(each["input_ids"], each["labels"]) for each in shown]
    assert batch_of_step_4(SETTINGS | {"job.dump_folder": "fresh"}) != expected
    assert batch_of_step_4(SETTINGS) == expected
    Path("stream").rename("moved")
    Path("run.toml").write_text(Path("run.toml").read_text().replace('"stream"', '"moved"'))
    assert "by the rules of an earlier release" in run(SETTINGS | {"job.check_memory": False})
    for key, losses in json.loads(Path("unbroken-metrics.json").read_text()).items():
        assert {str(row["step"]): row[key] for row in metrics("run", key)} == pytest.approx(losses, rel=1e-5)
