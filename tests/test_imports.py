"""The tree shows the design: imports run one way, and only model/ knows a model."""

import ast
import re
import sys

import pytest
from support.ranks import ROOT, on_ranks

PACKAGE = ROOT / "torchtitan_mini"
ORDER = """
    __main__ cli experiments launch recipe planner trainer evaluate build job callback convert checkpoint
    metrics step optim parallel model objectives data tokenizer config storage runtime utils __init__
""".split()  # noqa: SIM905
SOURCES = {file.relative_to(PACKAGE).as_posix(): file.read_text(encoding="utf-8") for file in PACKAGE.rglob("*.py")}


def imported_names(source):
    """Inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"line {node.lineno} should name its module in full"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(file):
    return re.split("[/.]", file)[0]


def test_no_layer_imports_one_above_it():
    upward = [
        f"{file} imports {name}"
        for file, source in SOURCES.items()
        for name in imported_names(source)
        if name.startswith(f"{PACKAGE.name}.") and ORDER.index(name.split(".")[1]) < ORDER.index(layer_of(file))
    ]
    assert not upward


def sees_a_whole_config(source):
    """Return whether a module imports the Config class, or reaches a config through a run's spec or a manifest."""
    for node in ast.walk(ast.parse(source)):
        is_config = isinstance(node, ast.Attribute) and node.attr == "config"
        if is_config and re.search(r"(spec|manifest|run)$", ast.unparse(node.value)):
            return True
    return f"{PACKAGE.name}.config.schema.Config" in imported_names(source)


@pytest.mark.slow
def test_below_job_only_code_that_stores_or_reads_runs_sees_a_whole_config():
    below = set(ORDER[ORDER.index("job") + 1 :]) - {"config", "callback"}
    seeing = {file for file, source in SOURCES.items() if layer_of(file) in below and sees_a_whole_config(source)}
    assert "convert/formats.py" in seeing  # It only reads `manifest.config`.
    assert {layer_of(file) for file in seeing - {"convert/formats.py"}} <= {"checkpoint", "metrics"}


# These modules describe any model. All others of model/ implement one part of a block, or one family.
MODEL_INTERFACE = """
    args contract definition families families.family freezing init local mixers own_forward probe resolve sums
    transformer trial
""".split()  # noqa: SIM905
MODEL_PARTS_IN_USE = {
    # Expert parallelism takes a sparse block apart.
    "parallel/expert.py": {"block", "experts", "grouped"},
    # The planner replaces the functions that need a GPU.
    "planner/trace.py": {"masks"},
}


def model_modules(source):
    """Yield each module of model/ that a source imports, or imports from."""
    prefix = f"{PACKAGE.name}.model."
    for name in imported_names(source):
        if name.startswith(prefix):
            name = name.removeprefix(prefix)
            path = "model/" + name.replace(".", "/")
            is_module = f"{path}.py" in SOURCES or f"{path}/__init__.py" in SOURCES
            yield name if is_module else name.rpartition(".")[0]


def test_outside_model_only_the_listed_files_import_a_family_a_mixer_or_a_part_of_a_block():
    outside = {file: source for file, source in SOURCES.items() if layer_of(file) != "model"}
    parts = {file: set(model_modules(source)) - set(MODEL_INTERFACE) for file, source in outside.items()}
    assert {file: used for file, used in parts.items() if used} == MODEL_PARTS_IN_USE


def test_only_its_own_files_know_latent_attention():
    knowing = {file for file, source in SOURCES.items() if "latent" in source.lower()}
    tables = {"config/model.py", "model/args.py", "model/mixers/__init__.py"}
    assert knowing == tables | {
        "model/mixers/latent_attention.py",
        "model/families/deepseek_v3.py",
        "convert/hf_config.py",
        "recipe/shapes.py",
    }


def test_a_training_rank_imports_neither_scipy_nor_matplotlib():
    users = {file for file, source in SOURCES.items() if re.search(r"(from|import) (scipy|matplotlib)", source)}
    assert {layer_of(file) for file in users} == {"experiments"}
    assert not on_ranks(1, _plotting_modules)[0]


def _plotting_modules():
    """The fork server has imported all of the trainer."""
    assert "torchtitan_mini.trainer.loop" in sys.modules
    return {"scipy", "matplotlib"} & sys.modules.keys()


def test_the_trainer_imports_no_monitor():
    """It gets them as a list of callbacks. Only the planner, which counts the memory of one, knows of another."""
    monitors = f"{PACKAGE.name}.trainer.callbacks."
    imports = {
        (file, name.removeprefix(monitors).partition(".")[0])
        for file, source in SOURCES.items()
        for name in imported_names(source)
        if name.startswith(monitors) and not file.startswith("trainer/callbacks/")
    }
    assert imports == {("trainer/trainer.py", "built_in"), ("planner/trace.py", "layer_stats")}


def test_no_test_imports_another():
    files = (ROOT / "tests").rglob("*.py")
    assert not [file for file in files for name in imported_names(file.read_text("utf-8")) if "test_" in name]


def test_private_parts_of_torch_are_used_in_few_files():
    private = re.compile(r"\b(torch|dist|aten|mesh|DeviceMesh)(\.\w+)*(\.| import (\w+, )*)_[a-zA-Z]")
    users = {file for file, source in SOURCES.items() if "internals/" not in file and private.search(source)}
    of_one_feature = {"parallel/async_tensor.py", "parallel/float8.py", "planner/compiled.py", "planner/fake.py"}
    assert users == {"runtime/device.py", *of_one_feature}
