"""`init` must write files that train, say what they cost, and refuse what cannot work without leaving anything."""

import json
import random
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support.corpora import CHATML, chat_tokenizer, conversations, jsonl, prose
from support.experiments import command
from support.init import init
from support.plans import plan
from support.runs import check_at_launch, run

from torchtitan_mini.config.load import load_config
from torchtitan_mini.config.model import ModelConfig
from torchtitan_mini.convert.formats import open_weights
from torchtitan_mini.convert.hf_config import write_config
from torchtitan_mini.data import load_tokenizer
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.model.families import FAMILIES, model_args
from torchtitan_mini.recipe import choose, layout, rules
from torchtitan_mini.runtime.device import GIB, Card
from torchtitan_mini.utils.errors import UserError

BYTES = "--data text.txt --tokenizer bytes"
HAN = range(0x4E00, 0x4E00 + 3000)
RUNS = [("10M", "qwen3", 1), ("150M", "qwen3", 8), ("1B", "qwen3", 8), ("8B", "qwen3", 64), ("7B", "qwen3_moe", 8)]


def launched(file, ranks=1):
    """Run every check of the launcher, which also opens the data. Return the phase and its training corpus."""
    phase = check_at_launch({"job.config_file": file}, ranks)
    phase.validation_data()
    (corpus,) = phase.training_data().sources.values()
    return phase, corpus


def all_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.slow
def test_the_printed_command_trains_and_its_model_can_be_continued_and_fine_tuned(tmp_path):
    tokenizer = chat_tokenizer(tmp_path / "tokenizer")
    odd = 'it\'s "a" \\ $HOME; #\n[é]'
    Path("text.txt").rename(f"{odd}.txt")
    printed = init(
        "--size 30K --tokens 2K --seq-len 32", f"{odd}.toml", "--data", f"{odd}.txt", "--tokenizer", tokenizer
    )
    assert shlex.split(printed.partition("Next:")[2]) == [
        "torchtitan-mini",
        "train",
        "--job.config_file",
        f"{odd}.toml",
    ]
    run({"job.config_file": f"{odd}.toml", "validation.tokens": 256}, ranks=2)
    folder = RunFolder(Path("outputs", odd))
    losses = [row["val_loss"] for row in folder.metrics() if "val_loss" in row]
    assert losses[-1] < 0.9 * np.log(load_tokenizer(tokenizer).vocab_size)
    assert folder.summary()["tokens"] == pytest.approx(2000, rel=0.1)

    Path("chat.jsonl").write_text(jsonl(conversations(200), "messages"))
    for data, (least, most) in {f"{odd}.txt": (0.9, 1.1), "chat.jsonl": (1.8, 3.3)}.items():
        file = f"from-{Path(data).suffix}.toml"
        init(file, "--data", data, "--from", folder.path)
        phase, corpus = launched(file)
        config = phase.spec.config
        assert least < config.training.steps * phase.spec.global_batch_size / corpus.sequences < most
        assert phase.initial and phase.tokenizer.fingerprint == load_tokenizer(tokenizer).fingerprint
        assert config.optimizer.name == "AdamW" and config.lr_scheduler.warmup_steps
        assert config.optimizer.lr < rules.adamw_lr(30_000) / 2
        assert config.model.document_masking == corpus.is_chat
        assert not re.search("init_|zero_", Path(file).read_text("utf-8"))


def test_a_ladder_shares_its_tokenizer_and_validation_and_overwrites_no_tokenizer():
    Path("ladder").mkdir()
    Path("ladder/tokenizer.model").write_text("precious")
    printed = init("ladder --data text.txt --size 20K,0.2M --tokens 100K,9M --optimizer adamw")
    names = ["20K-100K", "20K-9M", "200K-100K", "200K-9M"]
    assert Path("ladder/tokenizer.model").read_text() == "precious"
    configs = [load_config(f"ladder/{name}.toml") for name in names]
    shared = {(c.model.tokenizer_path, c.training.seq_len, c.validation.holdout, c.validation.tokens) for c in configs}
    assert len(shared) == 1 and len({config.job.dump_folder for config in configs}) == 4
    phase, corpus = launched("ladder/20K-9M.toml")
    config = phase.spec.config
    assert config.checkpoint.keep_every % config.checkpoint.interval == 0
    assert config.checkpoint.keep_every <= config.training.steps * (1 - config.lr_scheduler.decay_ratio)
    epochs = float(re.findall(r"([\d.]+)\s+epochs", printed)[-1])
    assert epochs == pytest.approx(9e6 / corpus.cut, rel=0.1)
    _, name, *flags = shlex.split(printed.partition("Next:")[2])
    listed = command(name, *flags, "--dry-run")
    assert all(each in listed for each in names)
    of_folder = command(name, "ladder", *flags[-2:], "--dry-run")
    assert sorted(of_folder.splitlines()) == sorted(listed.splitlines())


@pytest.mark.parametrize(
    "text",
    ["To be, or not to be, that is the question.\n" * 6, "".join(map(chr, random.Random(0).choices(HAN, k=9000)))],
    ids=["a few lines", "many characters"],
)
def test_a_tokenizer_is_trained_on_any_small_text(text):
    Path("text.txt").write_text(text, encoding="utf-8")
    init("a.toml --data text.txt --size 20K --tokens 5K")
    phase, _ = launched("a.toml")
    assert phase.tokenizer.decode(phase.tokenizer.encode(text)) == text


def test_token_files_bring_their_tokenizer_or_their_largest_id(tmp_path):
    tokenizer = chat_tokenizer(tmp_path / "tokenizer")
    command("tokenize", "--data", "text.txt", "--tokenizer", "tokenizer", "--eos-id", 3, "--out", "tokens")
    init("a.toml --data tokens --size 20K")
    assert launched("a.toml")[0].tokenizer.fingerprint == load_tokenizer(tokenizer, 3).fingerprint
    with pytest.raises(UserError, match="different vocabulary"):
        init("b.toml --data tokens --size 20K --tokenizer bytes")

    np.append(np.arange(9000) % 100, 700).astype(np.uint16).tofile("ids.bin")
    assert "tokenizer_path" in init("b.toml --data ids.bin --token-dtype uint16 --size 20K")
    assert launched("b.toml")[0].spec.args.vocab_size == 701
    with pytest.raises(UserError, match="holds the id 700"):
        init("c.toml --data ids.bin --token-dtype uint16 --size 20K --tokenizer bytes")


def test_a_folder_is_validated_on_its_own_split_and_no_old_run_is_resumed():
    Path("outputs/a").mkdir(parents=True)
    Path("corpus").mkdir()
    for seed, split in enumerate(["train", "validation"]):
        Path(f"corpus/{split}.jsonl").write_text(jsonl([prose(2000, seed)], "body"))
    init("a.toml --data corpus --text-column body --tokenizer bytes --size 20K")
    phase, corpus = launched("a.toml")
    (held,) = phase.validation_data().sets.values()
    assert corpus.cut == corpus.tokens and held.source.tokens == len(prose(2000, 1).encode()) + 1
    assert phase.spec.config.job.dump_folder == "outputs/a-2"


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3", "qwen3_next", "smollm3"])
def test_a_model_on_the_hub_gets_its_shape_written_for_plan(family, monkeypatch):
    args = model_args(ModelConfig(name=family, n_layers=8, tie_embeddings=False, pad_token_id=2), 300)
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(write_config(args, FAMILIES[family])))
    monkeypatch.setattr(choose, "open_weights", lambda name: open_weights("model"))
    init(f"a.toml {BYTES} --from someone/model")
    written = model_args(load_config("a.toml").model, 0)
    assert not written.differences(args) and written.pad_token_id == 2


def test_conversations_stay_whole_or_the_user_is_told(tmp_path):
    chat_tokenizer(tmp_path / "tokenizer")
    Path("chat.jsonl").write_text(jsonl(conversations(99), "messages"))
    flags = "--data chat.jsonl --tokenizer tokenizer --size 20K"
    assert "are cut" not in init(f"a.toml {flags}")
    assert "of over 16 tokens are cut" in init(f"b.toml {flags} --seq-len 16")


@pytest.mark.parametrize(
    ("data", "context", "seq_len"),
    [("text.txt", 64, 64), ("text.txt", 8192, 1024), ("chat.jsonl", 64, 1024)],
)
def test_a_trained_model_keeps_a_long_context_and_sees_whole_conversations(data, context, seq_len, tmp_path):
    chat_tokenizer(tmp_path / "model")
    args = model_args(ModelConfig(n_layers=2), 320)
    Path("model/config.json").write_text(json.dumps(write_config(args, FAMILIES["llama3"], context)))
    Path("text.txt").write_text(prose(40_000), encoding="utf-8")
    long = [{"role": "user", "content": prose(200)}, {"role": "assistant", "content": prose(70)}]
    Path("chat.jsonl").write_text(jsonl([*conversations(30), long], "messages"))
    assert "are cut" not in init(f"a.toml --data {data} --from model")
    training = load_config("a.toml").training
    assert training.seq_len == seq_len and training.global_batch_size > 1


@pytest.mark.parametrize(("data", "new_rows"), [("text.txt", 0), ("chat.jsonl", 1)])
def test_an_added_token_gets_a_row_only_if_the_data_uses_it(data, new_rows, tmp_path):
    chat_tokenizer(tmp_path / "model", template=CHATML.replace("<|start|>", "<|turn|>"))
    tokenizer = tokenizers.Tokenizer.from_file("model/tokenizer.json")
    known = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<|turn|>"])
    tokenizer.save("model/tokenizer.json")
    args = model_args(ModelConfig(n_layers=2), known)
    Path("model/config.json").write_text(json.dumps(write_config(args, FAMILIES["llama3"])))
    Path("chat.jsonl").write_text(jsonl(conversations(30), "messages"))
    init(f"a.toml --data {data} --from model")
    assert load_config("a.toml").model.vocab_size == known + new_rows


def test_another_number_of_ranks_is_told_which_local_batch_keeps_the_run():
    init(f"a.toml {BYTES} --size 20K")
    with pytest.raises(UserError, match=r"With training\.local_batch_size 3, the global batch can stay"):
        launched("a.toml", ranks=4)
    phase = check_at_launch({"job.config_file": "a.toml", "training.local_batch_size": 3}, 4)
    assert phase.spec.global_batch_size == load_config("a.toml").training.global_batch_size


REFUSALS = {
    f"text.txt {BYTES} --size 1M": "text.txt exists",
    f"text.txt/a.toml {BYTES} --size 1M": "text.txt is a file, and not a folder",
    f"runs/ {BYTES} --size 1M": "such as runs/run.toml",
    f"new/{'long' * 80}.toml {BYTES} --size 20K": "name too long",
    "a.toml --data absent --size 1M": "--data: .*absent",
    "a.toml --data empty.txt --size 1M": "empty.txt is empty",
    "a.toml --data chat.jsonl --size 1M": "chat template",
    "a.toml --data chat.jsonl --size 1M --tokenizer bytes": "chat template",
    "a.toml --data text.txt --size 1M --tokenizer absent.model": "--tokenizer: there is no file",
    "a.toml --data text.txt --size 70B --card H100": r"does not fit 1 H100.* --gpus \d+, or a --size of about \dB",
    "ladder --data text.txt --size 1M,400B": r"does not fit this machine.* --gpus \d+ --card H100",
    "a.toml --data text.txt --gpu-hours 1e-6 --card H100": "too short for any model. Give at least 0.0",
    "a.toml --data text.txt --gpu-hours 10": "--gpu-hours: needs a GPU",
    f"a.toml {BYTES} --size 1M --price 2": "--price: needs a GPU",
    f"a.toml {BYTES} --size 1M --card H1000": "is not one of",
    f"a.toml {BYTES} --size 150": "--size: should be from",
    f"a.toml {BYTES} --size 1M --family gpt9": "--family: should be one of llama3",
    "a.toml --data text.txt --size 1M --tokens 5": "--tokens: .* Give at least",
    f"a.toml {BYTES} --size 1M --seq-len 1000000": "lower --seq-len",
    f"a.toml {BYTES} --from ./absent": "--from: There is no folder",
    f"s3://bucket/a.toml {BYTES} --size 1M": "not a URL",
    f"a.toml {BYTES}": "one of the arguments --size --gpu-hours --from",
    f"a.toml {BYTES} --size 1M --from model": "not allowed with",
    f"a.toml {BYTES} --size 1M --gpu-hours 1": "not allowed with",
    f"a.toml {BYTES} --gpu-hours 1 --tokens 1B": "Leave --tokens out",
    f"a.toml {BYTES} --from model --family llama3": "Leave --family out",
    "a.toml --data text.txt --size 1M --eos-id 0": "Name that with --tokenizer",
    f"a.toml {BYTES} --size 1M --optimizer SGD": "Muon or AdamW",
    f"a.toml {BYTES} --size 1M,1000K": "same number twice",
    f"a.toml {BYTES} --gpu-hours nan": "should be from",
    **{f"a.toml {BYTES} --size={size}": "such as 150M" for size in ("0", "-1M", "nan", "inf", "1M,", "big")},
}


@pytest.mark.parametrize("flags", REFUSALS)
def test_a_refusal_says_what_would_do_and_leaves_nothing(flags, capsys):
    Path("empty.txt").write_text(" \n")
    Path("chat.jsonl").write_text(jsonl(conversations(9), "messages"))
    before = all_files()
    with pytest.raises((UserError, SystemExit)) as error:
        init(flags)
    assert re.search(REFUSALS[flags], f"{error.value} {capsys.readouterr().err}")
    assert all_files() == before


@pytest.mark.parametrize(
    ("name", "gib", "card", "peak"),
    [("NVIDIA H100 PCIe", 79, "H100", 756), ("NVIDIA A100-SXM4-40GB", 39, "A100-40GB", 312)],
)
def test_this_machine_is_planned_as_the_nearest_card_with_its_own_figures(name, gib, card, peak, monkeypatch):
    monkeypatch.setattr(layout.devices, "own_card", lambda ranks: Card(name, gib * GIB, (8, 0)))
    machine = layout.find_machine(layout.Hardware(gpus=2))
    assert (machine.card.name, machine.card.memory) == (card, gib * GIB)
    assert machine.cluster.rates.bfloat16 == pytest.approx(peak * 1e12)


@pytest.mark.slow
def test_a_budget_is_spent_and_not_exceeded():
    printed = init(f"a.toml {BYTES} --gpu-hours 0.01 --optimizer AdamW --card L40S --price 2000")
    report = plan({"job.config_file": "a.toml"}, "--gpus 1 --card L40S --price 2000", "--json")
    assert report["fits"] and 0.0095 <= report["gpu_hours"] <= 0.01
    assert 8 <= report["total_tokens"] / report["parameters"] <= 60
    assert f"costs {report['cost']:,.2f}" in " ".join(printed.split())
    assert f"optimizer takes {report['optimizer_share']:.1%}" in printed


@pytest.mark.parametrize(("waits_for_host", "advice"), [(True, "with --gpus 1, the share is 3.8%"), (False, "")])
def test_fewer_gpus_are_advised_only_if_the_optimizer_then_takes_less(waits_for_host, advice, monkeypatch):
    def on_gpus(recipe, machine):
        passes = recipe.batch_size / recipe.best_batch_size / machine.gpus
        update = 0.16 if waits_for_host else 1 / machine.gpus
        choice = layout.Choice(layout.Layout(shard=machine.gpus), 1, recipe.batch_size, "none")
        return replace(recipe, choice=choice, timing=layout.Timing(passes + update, update / (passes + update))), None

    monkeypatch.setattr(layout, "_on_gpus", on_gpus)
    printed = " ".join(init(f"a.toml {BYTES} --size 20K --tokens 20M --gpus 8 --card H100").split())
    assert "A larger batch would lower that share" in printed
    assert advice in printed and ("--gpus" in printed) == waits_for_host


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("size", "family", "gpus"), RUNS)
def test_a_file_fits_its_cards_and_the_optimizer_takes_little_of_a_step(size, family, gpus):
    printed = init(f"a.toml --data builtin --size {size} --family {family} --card H100 --gpus {gpus}")
    report = plan({"job.config_file": "a.toml"}, f"--gpus {gpus} --card H100", "--json")
    assert report["fits"] and report["optimizer_share"] <= 0.05
    assert float(re.search(r"optimizer takes ([\d.]+)%", printed)[1]) <= 5


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_small_card_gets_recomputation():
    cards = "--gpus 2 --gpu-memory-gib 0.13"
    init(f"a.toml {BYTES} --size 3M --seq-len 4096 --optimizer AdamW {cards}")
    report = plan({"job.config_file": "a.toml"}, cards, "--json")
    assert report["fits"] and (report["activation_checkpoint"]["mode"] != "auto" or report["layout"]["shard"] == 1)
