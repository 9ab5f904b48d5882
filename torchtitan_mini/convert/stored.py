"""This module loads a stored model into one process, for the commands that export, evaluate or generate."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchtitan_mini.convert.formats import open_weights, recorded_args
from torchtitan_mini.data import Tokenizer, load_tokenizer
from torchtitan_mini.data.chat.encode import chat_template
from torchtitan_mini.data.chat.turns import end_of_turn_ids, with_template
from torchtitan_mini.model.definition import ModelDefinition
from torchtitan_mini.model.transformer import Transformer
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.utils.errors import UserError, raise_if_any


class StoredModel:
    """A StoredModel has the weights, the ModelArgs and the tokenizer of a checkpoint or a Hugging Face model."""

    def __init__(self, name: str, tokenizer: str | None = None, eos_id: int | None = None) -> None:
        weights = open_weights(name)
        self.weights = weights
        self.args = recorded_args(weights)
        self.tokenizer = load_tokenizer(tokenizer, eos_id) if tokenizer else weights.tokenizer(eos_id)
        self._is_users_tokenizer = bool(tokenizer)
        if self.tokenizer and self.tokenizer.eos_id >= self.args.vocab_size:
            raise UserError(f"--tokenizer: its EOS is {self.tokenizer.eos_id}, but {name} has fewer ids than that")

    def tokenizer_as_tuned(self) -> Tokenizer | None:
        """Return the tokenizer with the chat template last trained with, unless the user named one that has its own."""
        known = list(filter(None, self.weights.chat_templates))
        if not (self.tokenizer and known) or (self._is_users_tokenizer and chat_template(self.tokenizer)):
            return self.tokenizer
        return with_template(self.tokenizer, known[-1])

    def end_of_turn_ids(self) -> list[int]:
        """List the tokens by which training on conversations has taught the model to end its turn."""
        tokenizer = self.tokenizer_as_tuned()
        if tokenizer is None:
            return []
        tokenizers = [with_template(tokenizer, template) for template in self.weights.chat_templates]
        of_templates = [token for each in tokenizers for token in end_of_turn_ids(each)]
        return of_templates + [token for token in self.weights.turn_ends if token in tokenizer.special_tokens()]

    def checked(self, class_name: str | None = None) -> ModelDefinition:
        """Verify that the files fit the built-in model or the user's class, and return its definition."""
        model = ModelDefinition(self.args, class_name, self.weights.kwargs)
        self.weights.verify()
        raise_if_any(self.weights.tensor_problems(model))
        for note in self.weights.notes():
            print(note, file=sys.stderr)
        return model

    def load(self, class_name: str | None = None, device: torch.device | str = "cpu") -> Transformer:
        """Load the model in float32. Only a class that the user names is imported, never one that the files name."""
        trained_as = self.weights.class_name
        if trained_as and not class_name:
            raise UserError(
                f"--model-class: {self.weights.name} was trained as {trained_as!r}, and a checkpoint imports nothing. "
                "If you trust that code, name it with --model-class"
            )
        definition = self.checked(class_name)
        model = definition.copy()
        weights = {name: self.weights.whole(definition, name).to(device) for name in definition.shapes}
        model.load_state_dict(weights, assign=True)
        model.has_dense_masks = True
        return model.requires_grad_(False).eval()


@contextmanager
def chosen_device(choice: str) -> Iterator[torch.device]:
    """Yield the device for a command, and explain running out of its memory. `auto` is a GPU if there is one."""
    try:
        yield devices.local_device() if choice == "auto" else torch.device("cpu")
    except torch.OutOfMemoryError:
        raise UserError("The model does not fit this GPU in float32. Add --device cpu") from None
