import base64
import json
import re
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import torch
from filelock import FileLock
from safetensors.torch import save_file
from support.ecosystem import (
    CODE,
    LLAMA3_ROPE,
    assert_same_logits,
    command,
    help_topics,
    no_warning,
    save_their_llama,
    tensors_in,
    their_model,
)
from support.plain import TINY, TP2
from support.ranks import ROOT, train
from transformers import AutoTokenizer

from torchtitan_mini.data import load_tokenizer
from torchtitan_mini.data.chat.conversations import Conversation
from torchtitan_mini.data.chat.encode import chat_encoder
from torchtitan_mini.utils.errors import UserError

TEXT = help_topics()[:60_000]
TEXTS = [
    *(CODE, "", " ", " a", "a ", "\n", "a▁b \ufdd0\ufdd1", "ﬁ ½ 語語", "it's 12345!\n\n"),
    *("a<s>b</s> <unk> <0x41> <|end_of_text|><|endoftext|>", "</s>", "a<sep>b <sep>"),
    re.sub(r"(\S)\1+", r"\1", help_topics()[100_000:130_000]),
]
RUNS = [f"x{mark * count}y" for mark in " -=" for count in range(40)]
LLAMA_LIKE = dict(model_type="bpe", byte_fallback=True, normalization_rule_name="identity")
PIECE_OPTIONS = {
    "llama2": LLAMA_LIKE | dict(remove_extra_whitespaces=False, allow_whitespace_only_pieces=True),
    "symbols": dict(model_type="bpe", add_dummy_prefix=False, user_defined_symbols=["<sep>"], bos_id=-1),
    # Like T5's, it has no piece for "<".
    "unigram": dict(character_coverage=0.99),
}


def make_tokenizer(kind, folder):
    path = folder / "mine.model"
    if kind == "bytes":
        return "bytes"
    if kind == "trained":
        (folder / "text.txt").write_text(TEXT)
        command("train-tokenizer", "--data", folder / "text.txt", "--vocab-size", 600, "--out", path)
    elif kind in PIECE_OPTIONS:
        with path.open("wb") as file:
            options = dict(model_writer=file, vocab_size=600, minloglevel=2) | PIECE_OPTIONS[kind]
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT.splitlines()), **options)
    elif kind == "tiktoken":
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator([TEXT], vocab_size=600, show_progress=False)
        tokens = [bytes([byte]) for byte in range(256)] + [bpe.decode([i]).encode() for i in range(256, 600)]
        lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(dict.fromkeys(tokens)))
        path.write_text("".join(lines))
    else:
        # As SmolLM2's: it splits digits, and names a class that does not.
        bpe, steps = tokenizers.ByteLevelBPETokenizer(), tokenizers.pre_tokenizers
        bpe.train_from_iterator([TEXT, "12345 " * 99], 600, special_tokens=["<|endoftext|>"], show_progress=False)
        bpe.pre_tokenizer = steps.Sequence([steps.Digits(individual_digits=True), bpe.pre_tokenizer])
        bpe.enable_truncation(10)
        bpe.save(str(path := folder / "tokenizer.json"))
        config = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_their_llama(tmp_path_factory.mktemp("model"), vocab_size=20_000)


@pytest.mark.parametrize("kind", ["bytes", "trained", *PIECE_OPTIONS, "tiktoken", "huggingface"])
def test_transformers_gives_the_training_runs_ids(model, tmp_path, kind):
    ours = load_tokenizer(name := make_tokenizer(kind, tmp_path))
    command("export", model, tmp_path / "out", "--tokenizer", name)
    with no_warning():
        theirs = AutoTokenizer.from_pretrained(tmp_path / "out")
    again = load_tokenizer(str(tmp_path / "out"))
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eos_id)
    assert (again.vocab_size, again.bos_id, again.eos_id) == (ours.vocab_size, ours.bos_id, ours.eos_id)
    # A unigram model's spellings of a run can tie, as docs/reference/tokenizers.md says.
    for text in TEXTS + RUNS * (kind != "unigram"):
        ids = ours.encode(text)
        assert (
            theirs(text, split_special_tokens=True).input_ids == ([] if ours.bos_id is None else [ours.bos_id]) + ids
        ), text[:50]
        assert again.encode(text) == ids
        if ours.decode(ids) == text:
            assert theirs.decode(ids, skip_special_tokens=True) == text


def test_a_chosen_eos_and_a_chat_template_are_kept(model, tmp_path):
    command("export", model, tmp_path / "a", "--tokenizer", "bytes", "--eos-id", 10)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "a")
    assert (theirs.eos_token_id, theirs("a\nĊ").input_ids) == (10, list("a\nĊ".encode()))

    name = make_tokenizer("huggingface", tmp_path)
    template = {"chat_template": "{{ messages[0].content }}<|endoftext|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(template))
    command("export", model, tmp_path / "b", "--tokenizer", name)
    chat = AutoTokenizer.from_pretrained(tmp_path / "b").apply_chat_template([{"role": "user", "content": "a"}])
    assert chat["input_ids"] == [*load_tokenizer(name).encode("a"), 0]


def test_a_trained_tokenizer_that_was_given_a_template_keeps_its_new_tokens_whole(model, tmp_path):
    """It follows docs/reference/huggingface.md."""
    base, out = tmp_path / "base", tmp_path / "out"
    command("export", model, base, "--tokenizer", make_tokenizer("trained", tmp_path))
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    edited = AutoTokenizer.from_pretrained(base, chat_template=template)
    edited.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    edited.save_pretrained(base)
    command("export", base, out)

    messages = [{"role": "user", "content": "Is it day?"}, {"role": "assistant", "content": "Yes"}]
    ours = load_tokenizer(str(base))
    (trained,) = chat_encoder(ours).encode_batch([Conversation(messages, "a row")])
    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(messages)["input_ids"]
    assert [*ids, ours.eos_id] == trained["id"].tolist() and (ids[0], ids[-1]) == (600, 601)
    assert load_tokenizer(str(out)).fingerprint == ours.fingerprint
    # llama.cpp reads only these two files.
    assert (out / "tokenizer.model").read_bytes() == (tmp_path / "mine.model").read_bytes()
    listed = json.loads((out / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert (listed["601"]["content"], listed["601"]["special"]) == ("<|im_end|>", True)


@pytest.mark.slow
def test_a_model_trained_from_nothing_generates_the_same_text_in_transformers(tmp_path):
    tokenizer = make_tokenizer("trained", tmp_path)
    settings = TINY | TP2 | {"model.vocab_size": 608, "model.rope_scaling_factor": 8, "model.tokenizer_path": tokenizer}
    settings |= {"training.dataset_path": tmp_path / "text.txt", "training.steps": 40, "optimizer.lr": 0.02}
    settings |= {"training.local_batch_size": 16, "job.dump_folder": tmp_path / "run", "checkpoint.enable": True}
    train(settings | {"metrics.enable_tensorboard": False}, ranks=2)
    (tmp_path / "mine.model").unlink()
    command("export", tmp_path / "run", tmp_path / "out")

    with no_warning():
        model, theirs = their_model(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    assert model.config.rope_parameters == LLAMA3_ROPE | {"rope_theta": 500_000.0}
    assert_same_logits(tmp_path / "run", model)
    ids = model.generate(**theirs("The value", return_tensors="pt"), max_new_tokens=20, do_sample=False)[0]
    text = command("generate", tmp_path / "run", "--prompt", "The value", "--max-tokens", 20, "--temperature", 0)
    assert text == theirs.decode(ids, skip_special_tokens=True) + "\n" and len(ids) > 20


def test_shards_hold_the_same_bits(model, tmp_path):
    assert "without a tokenizer" in command("export", model, tmp_path / "out", "--shard-mib", 3)
    assert len(list((tmp_path / "out").glob("model-0000?-of-00002.safetensors"))) == 2
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(model), rtol=0, atol=0)
    with no_warning():
        assert_same_logits(model, their_model(tmp_path / "out"))


def test_only_an_empty_folder_or_an_untouched_export_is_replaced(model, tmp_path):
    (out := tmp_path / "out").mkdir()
    command("export", model, out, "--shard-mib", 3)
    command("export", model, out)
    assert [file.name for file in out.glob("*.safetensors*")] == ["model.safetensors"]
    (out / "README.md").write_text("mine")
    for target in (out, out / "README.md", model):
        with pytest.raises(UserError, match="holds something other"):
            command("export", model, target)
    assert (out / "README.md").read_text() == "mine" and list(tmp_path.iterdir()) == [out]


def test_a_failed_export_leaves_what_was_there(tmp_path):
    source = save_their_llama(tmp_path / "in")
    huge = {name: values.clone() for name, values in tensors_in(source).items()}
    huge["lm_head.weight"][0, 0] = 1e6
    save_file(huge, source / "model.safetensors")
    command("export", source, tmp_path / "earlier")
    for out in ("earlier", "new"):
        with pytest.raises(UserError, match=r"output\.weight is not finite in torch\.float16"):
            command("export", source, tmp_path / out, "--dtype", "float16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["earlier", "in"]
    torch.testing.assert_close(tensors_in(tmp_path / "earlier"), huge, rtol=0, atol=0)


def test_a_running_export_is_left_alone_and_a_killed_one_cleared(model, tmp_path):
    (tmp_path / ".out.partial" / "draft").mkdir(parents=True)
    with FileLock(tmp_path / ".out.partial" / "lock"), pytest.raises(UserError, match="Another export"):
        command("export", model, tmp_path / "out")
    command("export", model, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_a_layernorm_model_and_a_damaged_checkpoint_are_refused(tiny_run, tmp_path):
    train(tiny_run | {"model.norm_type": "layernorm", "checkpoint.enable": True, "training.steps": 1})
    with pytest.raises(UserError, match=r"cannot hold model\.norm_type = layernorm"):
        command("export", tmp_path / "run", tmp_path / "out")
    (file := tmp_path / "run/checkpoint/step-1/__0_0.distcp").write_bytes(file.read_bytes()[::-1])
    with pytest.raises(UserError, match="does not match its checksum"):
        command("eval", tmp_path / "run", "--data", tmp_path / "tokens.npy", "--seq-len", 8)


HELP_OF_EACH = """
import contextlib, sys
from torchtitan_mini.cli import main

for name in sys.argv[1:]:
    sys.argv[1:] = [name, "--help"]
    with contextlib.suppress(SystemExit):
        main()
assert "torch" not in sys.modules
"""


def test_help_imports_no_torch():
    names = ["export", "eval", "generate", "tokenize", "train-tokenizer"]
    done = subprocess.run([sys.executable, "-c", HELP_OF_EACH, *names], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"usage: torchtitan-mini (\S+)", done.stdout) == names
