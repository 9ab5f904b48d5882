"""A stored model in one process, on the CPU, for the commands."""

from torchtitan_mini.checkpoint.initial import open_weights
from torchtitan_mini.config.schema import ModelConfig
from torchtitan_mini.convert.torchtitan import TorchtitanWeights
from torchtitan_mini.data import load_tokenizer
from torchtitan_mini.errors import UserError, refuse
from torchtitan_mini.model.flavors import model_shape
from torchtitan_mini.model.llama import Llama, meta_llama


class StoredModel:
    def __init__(self, name: str, tokenizer: str | None = None, eos_id: int | None = None) -> None:
        self.weights = weights = open_weights(name)
        if isinstance(weights, TorchtitanWeights):
            raise UserError(
                f"{name} is torchtitan's, and does not record the model's shape. Give it to a run as "
                "checkpoint.initial_load_path, and use that run's checkpoint"
            )
        self.tokenizer = load_tokenizer(tokenizer, eos_id) if tokenizer else weights.tokenizer(eos_id)
        self.shape = model_shape(ModelConfig(**weights.model_keys), weights.model_keys["vocab_size"])
        if self.tokenizer and self.tokenizer.eos_id >= self.shape.vocab_size:
            raise UserError(f"--tokenizer: its EOS is {self.tokenizer.eos_id}, but {name} has fewer ids than that")

    def checked(self) -> Llama:
        """The model on the meta device, once the files are known to fit it."""
        llama = meta_llama(self.shape)
        self.weights.verify()
        refuse(self.weights.tensor_problems(llama))
        return llama

    def load(self) -> Llama:
        """In float32."""
        llama = self.checked()
        llama.load_state_dict({name: self.weights.whole(llama, name) for name in llama.state_dict()}, assign=True)
        return llama.requires_grad_(False).eval()
