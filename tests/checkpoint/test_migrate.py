"""What earlier releases stored opens in today's spellings."""

import json
import shutil
import tomllib

import pytest
from support.ecosystem import LLAMA3_ROPE, assert_same_logits, command, their_model
from support.ranks import flags, metrics
from support.runs import curve, run
from support.stored import FIXTURES

import torchtitan_mini as mini
from torchtitan_mini.checkpoint.manifest import as_json, read_manifest
from torchtitan_mini.checkpoint.migrate import SCHEMA_VERSION, upgrade
from torchtitan_mini.config.keys import flatten
from torchtitan_mini.config.load import config_from, config_from_flags
from torchtitan_mini.config.schema import Config
from torchtitan_mini.job.resume import changes

SPELLINGS = FIXTURES / "spellings-0f381b0"
TABLE = {f"model.rope_scaling.{name}": value for name, value in LLAMA3_ROPE.items()}


@pytest.mark.slow
def test_a_run_in_the_old_spellings_resumes_with_no_report_of_a_change(tmp_path):
    """Never make this fixture anew: users have such checkpoints."""
    folder = shutil.copytree(SPELLINGS, tmp_path / "run")
    settings = {"job.config_file": folder / "run.toml", "job.dump_folder": folder}
    log = run(settings | {"training.dataset_path": folder / "text.txt"})
    assert curve(settings) == pytest.approx(json.loads((folder / "unbroken-losses.json").read_text())[3:], rel=1e-6)
    before_the_last_phase = log[: log.index("step:  4")]
    for false_report in ["checkpoint: model.", "checkpoint: phases", "No effect", "RoPE's settings differ"]:
        assert false_report not in before_the_last_phase


def test_a_stored_run_goes_on_with_its_callbacks_state_on_another_layout(tmp_path, monkeypatch):
    """Never make this fixture anew: users have such runs."""
    folder = shutil.copytree(FIXTURES / "callbacks-schema-1", tmp_path / "project")
    monkeypatch.chdir(folder)
    summary = mini.RunFolder("run").summary()
    assert [summary[key] for key in ("status", "signal", "step", "ranks")] == ["stopped", "SIGTERM", 2, 2]
    assert "Resuming from step 2" in run({"job.config_file": "run.toml"})
    for key, expected in json.loads((folder / "unbroken-metrics.json").read_text()).items():
        assert {str(row["step"]): row[key] for row in metrics("run", key)} == pytest.approx(expected, rel=1e-5)
    assert mini.RunFolder("run").summary()["status"] == "finished"


@pytest.mark.parametrize(
    ("fixture", "scaling"), [("format-1", None), ("format-2", None), (SPELLINGS.name, LLAMA3_ROPE | {"factor": 32})]
)
def test_stored_checkpoints_export(tmp_path, fixture, scaling):
    command("export", FIXTURES / fixture, tmp_path / "out", "--dtype", "float32")
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"] == scaling
    assert_same_logits(FIXTURES / fixture, their_model(tmp_path / "out"))


def test_every_stored_config_is_translated_once():
    old = {
        "job.config_file": "run.toml",
        "model.a_key_that_is_refused_today": 1,
        "model.rope_scaling_factor": 8.0,
        "model.rope_scaling.factor": None,
        "model.converters": ["quantize.linear.float8"],
        "phases": [{"name": "late", "model": {"rope_scaling_factor": 1.0, "norm_type": "fused_rmsnorm"}}],
    }
    upgraded = upgrade(
        {
            "shape": {"rope_scaling_factor": 8.0, "norm_type": "fused_rmsnorm"},
            "config": old,
            "written_config": old,
            "phases": [{"keys": {"model.rope_scaling.factor": None}}, {"keys": {"model.rope_scaling_factor": 8.0}}],
        }
    )
    late = {"name": "late", "model": {"rope_scaling": {"rope_type": "default"}, "norm_type": "rmsnorm"}}
    new = TABLE | {"model.converters": ["float8"], "phases": [late]}
    new = {key: value for key, value in flatten(Config()).items() if not key.startswith("model.")} | new
    new |= {"model.init_std": None, "model.init_gain": None, "model.zero_init": []}
    new["phases"] = [late | {"start_step": None, "start_tokens": None}]
    new |= {"job.config_file": "run.toml", "model.a_key_that_is_refused_today": 1}
    assert upgraded == {
        "shape": {"rope_scaling": LLAMA3_ROPE, "norm_type": "rmsnorm"},
        "config": new,
        "written_config": new,
        "phases": [{"keys": {"model.rope_scaling.factor": 8.0}}, {"keys": TABLE}],
        "config_files": ["run.toml"],
        "configs": [],
        "chat_templates": [""],
        "schema_version": SCHEMA_VERSION,
    }
    assert upgrade(upgraded) == upgraded


@pytest.mark.parametrize(
    "file", sorted(FIXTURES.rglob("manifest.json")), ids=lambda file: file.relative_to(FIXTURES).parts[0]
)
def test_a_stored_manifest_is_complete_once_it_is_read_and_survives_being_written_again(tmp_path, file):
    stored = json.loads(file.read_text())
    manifest = read_manifest(file.parent)
    assert manifest.config_files == stored.get("config_files", [stored["config"]["job.config_file"]])
    [config] = manifest.configs
    assert config["step"] == 0
    assert tomllib.loads(config["toml"])["optimizer"]["lr"] == manifest.base_config["optimizer.lr"]
    assert not changes(manifest.base_config, as_json(flatten(config_from(manifest.base_config))))

    (tmp_path / "manifest.json").write_bytes(manifest.encode())  # As an average does.
    assert json.loads((tmp_path / "manifest.json").read_text())["schema_version"] == SCHEMA_VERSION
    assert as_json(vars(read_manifest(tmp_path))) == as_json(vars(manifest))


LINEAR = {"rope_type": "linear", "factor": 2}
LINEAR_FILE = "model.rope_scaling = {rope_type = 'linear', factor = 2}"


@pytest.mark.parametrize(
    ("file", "given", "expected"),
    [
        ("model.rope_scaling_factor = 8.0", {}, LLAMA3_ROPE),
        ("model.rope_scaling_factor = 8.0", {"model.rope_scaling_factor": 1}, {"rope_type": "default"}),
        ("model.rope_scaling_factor = 8.0", {f"model.rope_scaling.{key}": LINEAR[key] for key in LINEAR}, LINEAR),
        (LINEAR_FILE, {"model.rope_scaling_factor": 8}, LLAMA3_ROPE),
        (f"model.rope_scaling_factor = 1.0\n{LINEAR_FILE}", {}, LINEAR),
    ],
)
def test_a_flag_beats_the_file_in_either_spelling_of_the_scaling(tmp_path, file, given, expected):
    (tmp_path / "run.toml").write_text(file)
    config, problems = config_from_flags(flags({"job.config_file": tmp_path / "run.toml"} | given))
    assert (config.model.rope_scaling.model_dump(exclude_none=True), problems) == (expected, [])


@pytest.mark.parametrize("factor", ["0.5", "nan", "inf", "true", "eight"])
def test_a_bad_factor_is_refused_under_its_own_name(factor):
    _, [problem] = config_from_flags(["--model.rope_scaling_factor", factor])
    assert str(problem).startswith("model.rope_scaling_factor: should be a number of at least 1")
