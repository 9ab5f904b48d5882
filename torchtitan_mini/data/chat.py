"""A conversation as the tokens that the tokenizer's chat template gives it, and which of them are targets."""

import json
import os
import re
import secrets
from datetime import datetime
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import Any

import jinja2
import numpy as np
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Encoding

from torchtitan_mini.data.documents import Conversation
from torchtitan_mini.data.token_files import CONVERSATION_TOKEN
from torchtitan_mini.data.tokenizers import HuggingFaceTokenizer, Tokenizer
from torchtitan_mini.utils.errors import UserError

# Some templates print the date. With the real one, a resume would read other tokens.
TEMPLATE_DATE = datetime(2025, 1, 1)
# No corpus holds these, and none of them reaches a token.
SPELT, SPECIAL, CONTENT = (secrets.token_hex(8) for _ in range(3))

Messages = list[dict[str, Any]]


def chat_template(tokenizer: Tokenizer) -> str | None:
    return tokenizer.settings.chat_template if isinstance(tokenizer, HuggingFaceTokenizer) else None


@cache
def chat_encoder(tokenizer: Tokenizer) -> "ChatEncoder | None":
    if isinstance(tokenizer, HuggingFaceTokenizer) and (template := chat_template(tokenizer)):
        return ChatEncoder(tokenizer, template)
    return None


class ChatEncoder:
    def __init__(self, tokenizer: HuggingFaceTokenizer, template: str) -> None:
        self._eos_id, self._variables = tokenizer.eos_id, tokenizer.settings.named_tokens
        self.definition = [template, self._variables]
        self._template = _compile(template)
        self._spellings = sorted(tokenizer.special, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, self._spellings)) or "(?!)")
        # The model reads no special token out of text. The template's own get a second spelling, which it does read.
        self._model = tokenizer.new_model()
        self._model.post_processor = None
        added = tokenizer.spec["added_tokens"]
        special = [token for token in added if token["special"]]
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self._model.add_tokens(
            [AddedToken(SPECIAL + each["content"], **{f: each[f] for f in flags}) for each in special]
        )
        vocabulary = self._model.get_vocab()
        twins = {vocabulary[SPECIAL + token["content"]]: token["id"] for token in special}
        self._true_ids = np.arange(max([tokenizer.vocab_size, *twins]) + 1, dtype=np.uint32)
        self._true_ids[list(twins)] = list(twins.values())
        self._special = {*twins.values(), self._eos_id}
        self._markers = self._special | {token["id"] for token in added if token["content"].strip()}

    def encode_batch(self, conversations: list[Conversation]) -> list[np.ndarray]:
        """Each ends with EOS, as every document does."""
        parts = list(map(self._parts, conversations))
        encodings = self._model.encode_batch(["".join(each) for each in parts], add_special_tokens=False)
        return [self._tokens(*each) for each in zip(conversations, parts, encodings, strict=True)]

    def _parts(self, conversation: Conversation) -> list[str]:
        """The text to encode, cut before and after each of the assistant's contents."""
        try:
            messages = self._hidden(conversation.messages)
            text = self._render(messages)
            cuts = [0, *self._content_bounds(messages, text), len(text)]
        except Exception as error:  # A template can raise anything.
            reason = " ".join(str(error).replace(SPELT, "").split())
            raise UserError(f"{conversation.where}: the tokenizer's chat template fails on it: {reason}") from error
        marked = (self._spelling.sub(SPECIAL + r"\g<0>", text[start:stop]) for start, stop in pairwise(cuts))
        return [re.sub(rf"{SPELT}(\d+){SPELT}", lambda found: self._spellings[int(found[1])], part) for part in marked]

    def _hidden(self, value: Any) -> Any:
        """Without the spellings of special tokens, so that any in the template's output is the template's."""
        if isinstance(value, str):
            return self._spelling.sub(lambda found: f"{SPELT}{self._spellings.index(found[0])}{SPELT}", value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(inner) for key, inner in value.items()}
        return list(map(self._hidden, value)) if isinstance(value, list) else value

    def _render(self, messages: Messages, blanked: frozenset[int] = frozenset()) -> str:
        shown = [each | {"content": CONTENT} if index in blanked else each for index, each in enumerate(messages)]
        unset = {"tools": None, "documents": None, "add_generation_prompt": False}
        return self._template.render(**self._variables | unset, messages=shown)

    def _content_bounds(self, messages: Messages, text: str) -> list[int]:
        """A content is what changes in the text when it is replaced. That needs no marks in the template."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        frames = self._render(messages, frozenset(turns)).split(CONTENT)
        for show in (str, str.strip) * (len(frames) == len(turns) + 1):
            parts = [*chain(*zip(frames, (show(messages[turn]["content"]) for turn in turns), strict=False))]
            if "".join(parts) + frames[-1] == text:
                return list(accumulate(map(len, parts)))
        # The template edits contents, as Qwen 3's drops earlier thoughts. That takes a rendering for each turn.
        bounds = [0]
        for turn in turns:
            if len(frames := self._render(messages, frozenset([turn])).split(CONTENT)) == 1:
                raise ValueError(f"it leaves out the content of message {turn + 1}, so its targets are not known")
            bounds.append(max(bounds[-1], _shared_start(text, frames[0])))
            bounds.append(max(bounds[-1], len(text) - _shared_start(text[::-1], frames[-1][::-1])))
        return bounds[1:]

    def _tokens(self, conversation: Conversation, parts: list[str], encoding: Encoding) -> np.ndarray:
        text, ids, offsets = "".join(parts), self._true_ids[encoding.ids].tolist(), encoding.offsets
        if ids[-1:] != [self._eos_id]:
            ids, offsets = [*ids, self._eos_id], [*offsets, (len(text), len(text) + 1)]
        tokens = np.zeros(len(ids), CONVERSATION_TOKEN)
        starts, ends = np.array(offsets).T
        bounds = list(accumulate(map(len, parts)))
        turns = (message for message in conversation.messages if message["role"] == "assistant")
        for message, start, stop in zip(turns, bounds[::2], bounds[1::2], strict=False):
            first, after = int(np.searchsorted(ends, start, "right")), int(np.searchsorted(starts, stop))
            first += first < after and ids[first] in self._special  # It has swallowed the white space after it.
            # White space, or the calls of tools, may lie between the content and the token that ends the turn.
            calls_tools, end = bool(message.get("tool_calls")), after
            ending = self._special if calls_tools else self._markers
            while end < len(ids) and ids[end] not in ending and (calls_tools or not text[slice(*offsets[end])].strip()):
                end += 1
            if end == len(ids) or ids[end] not in ending:
                # Plain text ends it, unless the last token has taken that in.
                end = after - (ends[after - 1] > stop)
            tokens["target"][first : end + 1] = True
        tokens["id"], tokens["first"][0], tokens["target"][0] = ids, True, False
        return tokens


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  These are no paths.


class _GenerationMarks(Extension):
    """transformers' `{% generation %}`. Its body is rendered, and the targets follow the same rule as without it."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _compile(template: str) -> jinja2.Template:
    def raise_exception(message: str) -> None:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
        layout = {name: options[name] for name in ("separators", "sort_keys") if name in options}
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)

    extensions: list[Any] = [_GenerationMarks, "jinja2.ext.loopcontrols"]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": lambda form: TEMPLATE_DATE.strftime(form)}
    try:
        return sandbox.from_string(template)
    except jinja2.TemplateError as error:
        raise UserError(f"the tokenizer's chat template is no valid Jinja: {error}") from error
