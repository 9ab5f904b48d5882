import json
import subprocess
import sys
import tomllib

import jsonschema
import pytest
from support.plain import TINY, preflight
from support.ranks import ROOT, flags

from torchtitan_mini.config.files import PRESETS
from torchtitan_mini.config.json_schema import json_schema
from torchtitan_mini.config.keys import all_keys
from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.config.reference import markdown_tables
from torchtitan_mini.job.checks import resolve_spec
from torchtitan_mini.job.held_out import validation_source
from torchtitan_mini.job.phases import data_ranks_on, place_phases
from torchtitan_mini.utils.errors import Problem, UserError


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(*argv):
    config, problems = config_from_flags(list(argv))
    assert problems == []
    return config


def test_flag_beats_file_beats_default(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text("[training]\nsteps = 5\nseq_len = 64\n[optimizer]\nfused = false")
    monkeypatch.setenv("CONFIG_FILE", "a.toml")
    config = loaded("--training.steps", "7", "--optimizer.implementation=for-loop")
    assert (config.training.steps, config.training.seq_len, config.training.local_batch_size) == (7, 64, 8)
    assert (config.optimizer.implementation, loaded().optimizer.implementation) == ("for-loop", "foreach")
    assert loaded("--job.config_file", "llama3_8b.toml").model.flavor == "8B"


@pytest.mark.parametrize(
    ("argv", "key", "value"),
    [
        ("--compile.enable", "compile.enable", True),
        ("--compile.enable true --training.seed 1", "compile.enable", True),
        ("--metrics.enable-tensorboard False", "metrics.enable_tensorboard", False),
        ("--metrics.no-enable-tensorboard", "metrics.enable_tensorboard", False),
        ("--optimizer.no-fused", "optimizer.implementation", "foreach"),
        ("--optimizer.lr=1", "optimizer.lr", 1.0),
        ("--optimizer.lr .5e-3", "optimizer.lr", 5e-4),
        ("--validation.steps -1", "validation.steps", -1),
        ("--job.description=true", "job.description", "true"),
        ("--job.dump_folder 007", "job.dump_folder", "007"),
        ("--job.dump_folder=a=b-c", "job.dump_folder", "a=b-c"),
        ("--compile.components model loss", "compile.components", ["model", "loss"]),
        ("--compile.components model,loss", "compile.components", ["model", "loss"]),
        ('--compile.components ["loss"]', "compile.components", ["loss"]),
        ("--optimizer.kwargs.betas [0.9,0.99]", "optimizer.kwargs", {"betas": [0.9, 0.99]}),
        ("--optimizer.kwargs {a=1} --optimizer.kwargs.b x", "optimizer.kwargs", {"a": 1, "b": "x"}),
    ],
)
def test_flags(argv, key, value):
    section, name = key.split(".")
    assert getattr(getattr(loaded(*argv.split()), section), name) == value


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "my [run].TOML").write_bytes(b"\xef\xbb\xbf[training]\r\n\r\nsteps = 5 \r\n")
    assert loaded("--job.config_file", "my [run].TOML").training.steps == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[training]\nsteps = 5\nseq_len = = 3", r"a\.toml: broken TOML.*line 3"),
        ("[training]".encode("utf-16"), r"a\.toml: not UTF-8"),
        (b"#" * (2**20 + 1), "at most 1 MiB"),
        (b"[trainig]\nsteps = 5", r"trainig\.steps: unknown key\. The nearest is training\.steps"),
        (b"[training]\nlr = 1.0", r"training\.lr: unknown key\. The nearest is optimizer\.lr"),
        (b"[optimizer.kwargs]\nsince = 2025-01-31", "cannot hold a date"),
        (b"[nothing]", "nothing: unknown key"),
        (b"training = 3", "training: unknown key"),
        (b"[training]\nsteps = '5'", r"training\.steps: should be a valid integer"),
        (b"[training]\nsteps = true", r"training\.steps: should be a valid integer"),
        (b"[optimizer]\nfused = true\nimplementation = 'foreach'", "disagrees with optimizer.fused"),
        (b"[optimizer]\nkwargs = 3", "optimizer.kwargs: should be a table"),
        (b"[[optimizer.param_groups]]\npatern = 'a'", r"param_groups\[0\]\.patern: unknown key.*pattern"),
        (b"[[optimizer.param_groups]]\npattern = 'w'\nlr = -1.0", r"param_groups\[0\]\.lr: should be greater"),
        (b"[optimizer.param_groups]\npattern = 'w'", r"\[\[optimizer.param_groups\]\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        preflight(["--job.config_file", "a.toml"], 1, 1)


EARLY = {"optimizer.early_step_in_backward": True}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"job.config_file": "absent.toml"}, "absent.toml is neither a file nor a preset"),
        ({"job.dump_folder": ROOT / "train.py" / "out"}, "job.dump_folder"),
        ({"model.flavor": "9B"}, "model.flavor: llama3 has .*8B"),
        ({"model.n_heads": 6}, "model.n_heads: 6 does not divide model.dim"),
        ({"model.n_kv_heads": 3}, "model.n_kv_heads: 3 does not divide"),
        ({"model.head_dim": 7}, "model.head_dim"),
        ({"model.tokenizer_path": "./absent.model"}, "model.tokenizer_path"),
        ({"parallelism.data_parallel_shard_degree": 3}, "is 3 ranks, but the job has 4"),
        ({"parallelism.data_parallel_shard_degree": 0}, "data_parallel_shard_degree: should be positive"),
        ({"parallelism.tensor_parallel_degree": 4}, "4 does not divide model.n_kv_heads 2. These degrees work: 1, 2"),
        ({"parallelism.tensor_parallel_degree": 2, "training.seq_len": 15}, "training.seq_len 15"),
        ({"training.global_batch_size": 12}, "training.global_batch_size: 12 is not a multiple of 8"),
        ({"activation_checkpoint.selective_ac_option": "0"}, "selective_ac_option: cannot be '0'"),
        ({"compile.components": "optimiser"}, "compile.components: should be 'model', 'loss' or 'optimizer'"),
        ({"compile.enable": True, "compile.backend": "absent"}, "compile.backend"),
        ({"profiling.enable_profiling": True, "profiling.profile_freq": 2}, "profiling.profile_freq"),
        ({"optimizer.lr": -1}, "optimizer.lr: should be greater than or equal to 0"),
        ({"optimizer.lr": "nan"}, "optimizer.lr: should be a finite number"),
        ({"optimizer.lr": "inf"}, "optimizer.lr: should be a finite number"),
        ({"optimizer.name": "adamw"}, "optimizer.name: should be AdamW"),
        ({"optimizer.name": "absent:factory"}, "optimizer.name: cannot import absent:factory"),
        ({"optimizer.name": "torch.optim:SGD", "optimizer.beta1": 0.5}, "optimizer.beta1: is not passed"),
        ({"optimizer.name": "torch.optim:SGD", "optimizer.kwargs.lr": 0.5}, "optimizer.kwargs.lr"),
        ({"optimizer.name": "Muon", "optimizer.kwargs.moment": 0.5}, "optimizer.kwargs.moment"),
        ({"optimizer.kwargs.amsgrad": True}, "optimizer.kwargs: AdamW takes none"),
        ({"optimizer.lr_scaling": "sqrt"}, "needs optimizer.base_batch_size"),
        ({"optimizer.param_groups": '[{pattern = "("}]'}, "is not a regular expression"),
        ({"optimizer.param_groups": '[{pattern = "q_proj"}]'}, "matches no parameter.*layers.N.attention.wqkv"),
        ({"optimizer.param_groups": '[{pattern = "w"}, {pattern = "wo"}]'}, "an earlier group has taken"),
        ({"optimizer.param_groups": '[{pattern = "attention.wq"}]'}, "names some of wq, wk, wv.*Match wqkv"),
        ({"optimizer.param_groups": '[{pattern = "w3|w2"}]'}, "names some of w1, w3.*Match w13"),
        ({"checkpoint.load_step": 4}, "checkpoint.load_step: needs checkpoint.enable"),
        (EARLY, "early_step_in_backward: clipping"),
        (EARLY | {"training.max_norm": 0, "training.global_batch_size": 16}, "cannot accumulate"),
        ({"parallelism.pipeline_parallel_degree": 3}, "pipeline_parallel_degree 3 x .* is 3 ranks"),
        ({"parallelism.enable_async_tensor_parallel": True}, "enable_async_tensor_parallel: needs"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        preflight(flags(TINY | settings), 4, 1)


def test_all_problems_come_at_once():
    bad = {"training.stepz": 1, "optimizer.lr": "x", "training.global_batch_size": 3, "training.dataset_path": "absent"}
    with pytest.raises(UserError) as refusal:
        preflight(flags(TINY | bad), 1, 1)
    assert set(refusal.value.keys) == bad.keys()


def test_validation_inherits_the_text_column_only_where_it_can_have_one(tmp_path):
    for name in ("rows.jsonl", "text.txt"):
        (tmp_path / name).touch()
    settings = {"training.dataset_path": "rows.jsonl", "training.text_column": "content", "validation.enable": True}
    for path, column in [("rows.jsonl", "content"), ("text.txt", "text"), (None, "text")]:
        job = preflight(flags(settings | {"validation.dataset_path": path}), 1, 1)
        assert validation_source(job.spec.config).text_column == column


def test_a_tilde_that_names_no_user_stays_text():
    assert preflight(["--job.dump_folder=~no-such-user"], 1, 1).spec.config.dump_folder.name == "~no-such-user"


@pytest.fixture
def cpu_with_24_gib(monkeypatch):
    monkeypatch.setattr("torchtitan_mini.runtime.device.gpu_count", lambda: 0)
    monkeypatch.setattr("torchtitan_mini.runtime.device.host_memory", lambda: 24 * 2**30)


def test_a_missing_cpp_compiler_is_named(cpu_with_24_gib, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler, and absent\+\+ was not found"):
        preflight(["--compile.enable"], 1, 1)


def test_a_job_that_cannot_fit_is_refused_before_any_download(cpu_with_24_gib, monkeypatch):
    monkeypatch.setattr("torchtitan_mini.data.load_tokenizer", lambda *_: pytest.fail("fetched the tokenizer"))
    with pytest.raises(UserError, match=r"need 119\.7 GiB.*there is 24\.0 GiB.*job\.check_memory"):
        preflight(["--job.config_file", "llama3_8b.toml"], 2, 2)


def test_the_memory_check_counts_other_nodes_and_can_be_overridden(cpu_with_24_gib):
    argv = ["--job.config_file=llama3_8b.toml", "--model.tokenizer_path=bytes", "--training.dataset=builtin"]
    argv.append("--checkpoint.no-check_space")
    assert preflight(argv, 8, 1).spec.args.vocab_size == 128_256
    assert preflight([*argv, "--job.no-check-memory"], 1, 1).spec.layout.world_size == 1


@pytest.mark.parametrize("preset", sorted(PRESETS.glob("*.toml")), ids=lambda path: path.name)
def test_presets_resolve(preset):
    config, problems = loaded("--job.config_file", preset.name), []
    ranks = 2 if preset.stem == "small_recipe" else 64  # It fixes a global batch that suits a CPU.
    for phase in place_phases(config, data_ranks_on(ranks), problems).remaining:
        assert resolve_spec(phase.config, ranks).layout.world_size == ranks
    assert not problems


def test_help_lists_every_key_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchtitan_mini", "train", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert not any(line.endswith(("| torch", " numpy")) for line in done.stderr.splitlines())
    for name, key in all_keys().items():
        assert f"--{name}  (default: " in done.stdout
        assert key.meaning
    assert "optimizer.fused" in done.stdout


def test_the_json_schema_is_current_and_judges_as_the_trainer_does():
    schema = json.loads((PRESETS / "schema.json").read_text())
    assert schema == json_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for preset in PRESETS.glob("*.toml"):
        validator.validate(tomllib.loads(preset.read_text()))
    validator.validate({"job": {"extends": "a.toml"}, "training": {"sources": {"code": {"weight": 0}}}})
    for wrong in ({"training": {"stepz": 1}}, {"training": {"steps": 0}}, {"optimizer": {"fused": "yes"}}):
        with pytest.raises(jsonschema.ValidationError):
            validator.validate(wrong)


def test_the_reference_in_the_docs_is_current():
    assert (ROOT / "docs" / "reference" / "config.md").read_text().endswith(markdown_tables())


def test_the_reference_lists_the_choices_of_optional_keys_and_of_lists():
    rows = {line.split("`")[1]: line for line in markdown_tables().splitlines() if line.startswith("|`")}
    assert "Choices: default, linear, llama3, yarn." in rows["rope_type"]
    assert "Choices: dataloader, optimizer, lr_scheduler." in rows["exclude_from_loading"]
    assert "Choices" not in rows["selective_ac_option"]  # It takes any number too.


def test_every_whole_number_has_a_limit():
    keys = [name for name, key in all_keys().items() if int in key.types and not name.startswith(("model", "parallel"))]
    assert len(keys) > 20
    for name in keys:
        _, problems = config_from_flags([f"--{name}={2**63}"])
        assert [Problem.of(problem).key for problem in problems] == [name]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("training.seq_len = 1000000000000", "seq_len: should be less than or equal to 16777216"),
        ("training = {seq_len = 1000000, global_batch_size = 1000000}", "a step has 1,000,000,000,000 tokens"),
        ("training.steps = " + "9" * 5000, "broken TOML"),
        ("optimizer.kwargs.a = 0x" + "f" * 5000, "at most 64 bits"),
        ("optimizer.kwargs.a = " + "[" * 20 + "]" * 20, "nested at most 16 deep"),
        ("optimizer.kwargs.a = " + "[" * 50_000 + "]" * 50_000, "broken TOML"),
        ("a." * 50_000 + "a = 1", "broken TOML|nested at most"),
        ("job.description = '" + "a" * 70_000 + "'", "at most 65,536 characters"),
        ("[[training.sources]]\n" * 5000, "training.sources: may have at most 4,096"),
        ("".join(f"key{number} = 1\n" for number in range(20_000)), "^30 problems"),
    ],
    ids=lambda value: value[:30],
)
def test_a_size_past_its_limit_is_refused(tmp_path, content, message):
    (tmp_path / "a.toml").write_text(content)
    with pytest.raises(UserError, match=message):
        preflight(["--job.config_file", "a.toml"], 1, 1)
