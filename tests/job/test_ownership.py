"""A folder belongs to one run."""

import json
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w
from support.plain import plan_for
from support.ranks import metrics
from support.runs import check_at_launch, contents, run, saving_run, steps_saved, write_tokens
from support.stored import FIXTURES

import torchtitan_mini as mini
from torchtitan_mini.checkpoint.manifest import read_manifest
from torchtitan_mini.config.keys import nested_keys
from torchtitan_mini.job.plan import Resources
from torchtitan_mini.job.resolve import resolve_run
from torchtitan_mini.job.resume import find_checkpoint
from torchtitan_mini.storage.paths import user_location
from torchtitan_mini.utils.errors import UserError


def write_config(file, **changes):
    """The flags of a run in the default folder that is described by its file alone. It has no [checkpoint] switch."""
    keys = saving_run(file.parent) | {"training.dataset_path": "tokens.npy", "lr_scheduler.warmup_steps": 2}
    keys |= {"metrics.log_freq": 1, "training.steps": 4}
    keys |= {key.replace("__", "."): value for key, value in changes.items()}
    del keys["checkpoint.enable"], keys["job.dump_folder"], keys["metrics.enable_tensorboard"]
    file.write_text(tomli_w.dumps(nested_keys(keys)))
    return {"job.config_file": file, "job.dump_folder": file.parent / "outputs"}


def refusal(settings, folder):
    """The message, which gives both ways on. Nothing in the folder has changed."""
    before = contents(folder)
    with pytest.raises(UserError) as error:
        check_at_launch(settings)
    assert contents(folder) == before
    assert "To continue" in str(error.value) and "For a new run, pass another --job.dump_folder" in str(error.value)
    return str(error.value)


def resumed_step(settings):
    return check_at_launch(settings).checkpoint.manifest.step


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    run(write_config(folder / "first.toml") | {"training.dataset_path": folder / "tokens.npy"})
    return folder


@pytest.fixture
def first(finished_project, tmp_path, monkeypatch):
    """A copy of a project in which first.toml has finished, with checkpoints of steps 2 and 4."""
    folder = shutil.copytree(finished_project, tmp_path / "project")
    monkeypatch.chdir(folder)
    return {"job.config_file": folder / "first.toml", "job.dump_folder": folder / "outputs"}


def test_a_config_that_says_nothing_keeps_its_weights_and_its_curve(first):
    assert steps_saved(first) == [2, 4] and list(first["job.dump_folder"].glob("tb/*/events.out.*"))


@pytest.mark.parametrize("longer", [{}, {"training__steps": 8, "checkpoint__keep_latest_k": 2}])
def test_a_second_config_is_refused_in_the_first_ones_folder(first, tmp_path, longer):
    corpus = str(write_tokens(tmp_path / "other.npy", seed=1))
    second = write_config(Path.cwd() / "second.toml", training__dataset_path=corpus, optimizer__lr=0.01, **longer)
    message = refusal(second, tmp_path)
    assert "holds another run" in message and "first.toml at step 4" in message and "optimizer.lr: is 0.01" in message


def test_the_refusal_names_flags_that_continue_the_run(first):
    message = refusal(write_config(Path.cwd() / "second.toml", optimizer__lr=0.01), Path.cwd())
    words = message.split("or pass ")[1].split(". For a new run")[0].split()
    job = check_at_launch({flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)})
    assert "already finished" in job.finished_note()


def test_a_file_of_the_same_name_in_another_folder_is_another_run(finished_project, tmp_path):
    other = write_config(tmp_path / "first.toml", training__steps=8)
    assert "holds another run" in refusal(other | {"job.dump_folder": finished_project / "outputs"}, finished_project)


@pytest.mark.parametrize("key, value", [("optimizer.lr", 0.01), ("training.steps", 2), ("training.max_norm", 2.0)])
def test_a_finished_run_refuses_a_setting_that_could_not_take_effect(first, key, value):
    assert refusal(first | {key: value}, Path.cwd()).startswith(f"{key}: is {value}, but the run has")


def test_a_finished_run_tells_a_copy_of_its_corpus_from_another_in_the_same_place(first):
    assert "already finished" in check_at_launch(first).finished_note()
    write_tokens(Path("tokens.npy"), seed=1)
    assert refusal(first, Path.cwd()).startswith("training.dataset_path: is")


def test_another_corpus_under_the_runs_own_file_is_told_how_to_start_a_new_run(first, tmp_path):
    other = {"training.dataset_path": write_tokens(tmp_path / "other.npy", seed=1), "training.steps": 8}
    with pytest.raises(UserError, match=r"restart the data.*For a new run, pass another --job\.dump_folder"):
        check_at_launch(first | other)


def test_only_the_runs_own_file_starts_a_part_afresh(first):
    afresh = {"checkpoint.exclude_from_loading": ["optimizer"]}
    assert "could not take effect" in refusal(first | afresh, Path.cwd())
    shutil.rmtree("outputs/checkpoint/step-4")
    second = first | {"job.config_file": shutil.copy("first.toml", "second.toml")}
    assert "checkpoint.exclude_from_loading: is ['optimizer']" in refusal(second | afresh, Path.cwd())
    assert resumed_step(first | afresh) == resumed_step(second) == 2


@pytest.mark.slow
def test_a_requeued_recipe_may_change_how_its_phases_run_and_leave_out_what_the_run_remembers(tmp_path):
    def recipe(lr=0.001, **tables):
        phase = {"name": "late", "start_step": 3, "optimizer": {"lr": lr}} | tables
        settings = write_config(tmp_path / "run.toml", training__dataset_path=str(tmp_path / "tokens.npy"))
        file = settings["job.config_file"]
        file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | {"phases": [phase]}))
        return settings | {"checkpoint.folder": tmp_path / "shared", "job.check_memory": False}

    run(recipe(training={"local_batch_size": 2}) | {"checkpoint.keep_latest_k": 0, "metrics.layer_freq": 2})
    assert "no effect" not in check_at_launch(recipe(training={"local_batch_size": 2})).finished_note()
    requeued = {"job.dump_folder": tmp_path / "requeued"}
    assert resumed_step(recipe(training={"local_batch_size": 1}, checkpoint={"interval": 1}) | requeued) == 4
    assert "phases[0].optimizer.lr: is 0.5, but the run has 0.001" in refusal(recipe(lr=0.5) | requeued, tmp_path)


@pytest.mark.slow
def test_first_weights_at_a_url_are_told_apart_by_more_than_their_step(first, tmp_path, s3):
    bucket = s3.new_bucket()
    for name in ("a", "b"):
        for file in filter(Path.is_file, Path("outputs/checkpoint/step-4").iterdir()):
            (user_location(f"{bucket}/{name}/step-4") / file.name).write_bytes(file.read_bytes())
    tuned = first | {"job.dump_folder": tmp_path / "tuned", "training.dataset_path": Path.cwd() / "tokens.npy"}
    run(tuned | {"checkpoint.initial_load_path": f"{bucket}/a/step-4"})
    assert resumed_step(tuned | {"checkpoint.initial_load_path": f"{bucket}/a/step-4/"}) == 4
    assert "never read" in refusal(tuned | {"checkpoint.initial_load_path": f"{bucket}/b/step-4"}, tmp_path)


def test_a_finished_run_is_finished_on_any_layout_and_names_what_has_no_effect(first):
    assert "no effect" not in check_at_launch(first).finished_note()
    note = check_at_launch(first | {"parallelism.tensor_parallel_degree": 2}, ranks=2).finished_note()
    assert note.endswith("no effect: parallelism.tensor_parallel_degree")


def test_a_run_is_steered_by_its_own_file_its_flags_and_its_recorded_config(first):
    assert resumed_step(first | {"optimizer.lr": 0.01, "training.steps": 6}) == 4
    assert resumed_step(first | {"job.config_file": "outputs/config.toml", "training.steps": 6}) == 4
    assert resumed_step(write_config(first["job.config_file"], optimizer__lr=0.01, training__steps=6)) == 4


def test_a_renamed_file_goes_on_and_may_then_be_edited(first):
    shutil.rmtree("outputs/checkpoint/step-4")
    renamed = first | {"job.config_file": first["job.config_file"].rename(Path.cwd() / "renamed.toml")}
    assert "Resuming from step 2" in run(renamed | {"training.dataset_path": Path.cwd() / "tokens.npy"})
    assert resumed_step(renamed | {"training.steps": 6}) == 4


@pytest.mark.parametrize("folder", ["checkpoint", "elsewhere"])
def test_a_run_that_does_not_save_or_saves_elsewhere_leaves_the_weights_their_config(first, tmp_path, folder):
    if folder != "checkpoint":  # Only the dump folder's config.toml says where the checkpoints are.
        shutil.move("outputs/checkpoint", tmp_path / folder)
        recorded = Path("outputs/config.toml")
        recorded.write_text(recorded.read_text().replace('folder = "checkpoint"', f'folder = "{tmp_path / folder}"'))
    for keys in ({"checkpoint.enable": False}, {"checkpoint.folder": "new"}):
        assert f"{folder}. This job" in refusal(first | keys, tmp_path)


def test_first_weights_that_would_never_be_read_are_refused(first, finished_project):
    shutil.rmtree("outputs/checkpoint/step-4")
    message = refusal(first | {"checkpoint.initial_load_path": finished_project / "outputs"}, Path.cwd())
    assert message.startswith("checkpoint.initial_load_path: is") and "never read those weights" in message


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["disk", "store"])
def test_two_dump_folders_do_not_share_checkpoints_but_a_run_moves(tmp_path, kind, request):
    shared = tmp_path / "shared" if kind == "disk" else f"{request.getfixturevalue('s3').new_bucket()}/run"
    one = write_config(tmp_path / "run.toml", training__dataset_path=str(tmp_path / "tokens.npy"))
    one |= {"checkpoint.folder": shared}
    run(one)
    other = one | {"job.dump_folder": tmp_path / "other"}
    steered = {"optimizer.lr": 0.01, "training.steps": 8}
    for keys in (steered, {"training.steps": 8}, {"checkpoint.load_step": 2}, {"checkpoint.keep_latest_k": 1}):
        assert "another --checkpoint.folder" in refusal(other | keys, tmp_path)
    assert resumed_step(other) == 4  # Requeued.
    shutil.copytree(one["job.dump_folder"], other["job.dump_folder"])
    refusal(other | steered, tmp_path)

    shutil.rmtree(one["job.dump_folder"])  # So it has moved.
    assert resumed_step(other | steered) == 4
    shutil.rmtree(other["job.dump_folder"])  # On a new machine.
    assert resumed_step(one | steered) == resumed_step(other | {"training.steps": 8}) == 4
    refusal(other | steered, tmp_path)


@pytest.mark.slow
def test_a_default_deletes_no_checkpoint_that_the_runs_flags_kept(tmp_path):
    rules = {"checkpoint.keep_latest_k": 0, "checkpoint.keep_every": 3}
    settings = write_config(tmp_path / "run.toml", training__dataset_path=str(tmp_path / "tokens.npy"))
    settings |= {"checkpoint.interval": 1}
    run(settings | rules)
    run(settings := settings | {"training.steps": 12})
    assert steps_saved(settings) == list(range(1, 13))
    kept = plan_for(settings).current.spec.config
    assert (kept.checkpoint.keep_latest_k, kept.checkpoint.keep_every) == (0, 3)
    asked = plan_for(settings | {"checkpoint.keep_latest_k": 2, "checkpoint.keep_every": None}).current.spec.config
    assert (asked.checkpoint.keep_latest_k, asked.checkpoint.keep_every) == (2, None)


@pytest.mark.slow
def test_each_config_that_a_run_has_had_is_kept(first):
    first |= {"training.dataset_path": Path.cwd() / "tokens.npy"}
    run(first | {"optimizer.lr": 0.01, "training.steps": 5})
    for file in Path("outputs").glob("config*.toml"):  # As on a new machine.
        file.unlink()
    run(first | {"optimizer.lr": 0.02, "training.steps": 7})
    rates = {file.name: tomllib.loads(file.read_text())["optimizer"]["lr"] for file in Path("outputs").glob("*.toml")}
    assert rates == {"config.steps-1-4.toml": 0.003, "config.steps-5-5.toml": 0.01, "config.toml": 0.02}


@pytest.mark.parametrize("release", ["4eb6f5d", "0f381b0"])
def test_a_run_of_an_earlier_release_has_its_folder(tmp_path, monkeypatch, release):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"splits-{release}", tmp_path / "project"))
    own = {"job.config_file": "run.toml", "optimizer.lr": 0.125}
    assert resumed_step(own) == 2
    shutil.copy("run.toml", "second.toml")
    assert resumed_step({"job.config_file": "second.toml"}) == 2
    assert "run.toml at step 2" in refusal(own | {"job.config_file": "second.toml"}, tmp_path)
    # That release had no such key.
    frozen = {"job.config_file": "second.toml", "training.freeze": "norm"}
    assert "training.freeze: is ['norm'], but the run has []" in refusal(frozen, tmp_path)
    earlier, _ = check_at_launch(own).configs
    saved = json.loads(Path("run/checkpoint/step-2/manifest.json").read_text())["config"]
    assert tomllib.loads(earlier["toml"])["optimizer"]["lr"] == saved["optimizer.lr"] != 0.125


@pytest.mark.slow
def test_a_run_that_does_not_save_says_so_first_and_last_and_can_be_followed_by_any(tmp_path):
    unsaved = {key: value for key, value in saving_run(tmp_path).items() if not key.startswith("checkpoint.")}
    unsaved |= {"job.dump_folder": tmp_path / "outputs", "training.steps": 2}
    for _ in range(2):
        lines = run(unsaved).splitlines()
        assert "Nothing is kept" in lines[0] and "Nothing is kept" in lines[-1]
    mine = write_config(tmp_path / "mine.toml", training__dataset_path=str(tmp_path / "tokens.npy"))
    assert "Nothing is kept" not in run(mine)
    assert steps_saved(mine) == [2, 4] and len(metrics(mine["job.dump_folder"])) == 4


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """The folder of a run with a callback, which has saved step 2 of 4."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "callbacks-schema-1", tmp_path / "project"))
    monkeypatch.syspath_prepend(tmp_path / "project")
    return mini.RunFolder("run")


def test_the_config_that_a_folder_gives_may_make_its_run_longer(stopped):
    paths = {"job.dump_folder": "run", "training.dataset_path": "text.txt"}
    longer = stopped.config().with_values(paths | {"training.steps": 9})
    resumed = resolve_run(longer, Resources(1, 1)).current
    assert (resumed.steps_taken, resumed.phase.last_step) == (2, 9)


def test_a_job_goes_back_again_when_its_callbacks_have_changed(stopped):
    saved = read_manifest(stopped.path / "checkpoint/step-2")
    later = replace(saved, step=3, config=saved.config | {"checkpoint.load_step": 2})
    (stopped.path / "checkpoint/step-3").mkdir()
    (stopped.path / "checkpoint/step-3/manifest.json").write_bytes(later.encode())
    config = mini.load_config("run.toml", {"checkpoint.load_step": 2})
    edited = config.with_values({"callbacks": [{"name": "stateful:Stateful", "kwargs": {"decay": 0.9}}]})
    found = [find_checkpoint(each, verify=lambda _: None)[0].manifest.step for each in (config, edited)]
    assert found == [3, 2]
