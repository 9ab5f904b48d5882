"""This module defines a [[phases]] table, and lists the keys that a phase cannot set."""

from pydantic import ConfigDict

from torchtitan_mini.config.model import INIT_KEYS
from torchtitan_mini.config.section import PositiveCount, Section, Text, TokensOrZero

MAX_PHASES = 256
# A phase starts as a resume does, so job/resume.py and the data loader refuse any other change that cannot work.
FIXED_KEYS = {
    ("model.name", "model.flavor"): "the model cannot change within a run",
    ("model.tokenizer_path",): "the tokenizer cannot change within a run",
    ("training.steps", "training.tokens"): "sets the length of the whole run. A phase ends where the next one starts",
    (
        "job.config_file",
        "job.extends",
        "job.dump_folder",
        "checkpoint.enable",
        "checkpoint.folder",
    ): "applies to the whole run",
    ("job.max_restarts",): "applies to the whole job, since one launcher runs all phases",
    INIT_KEYS: "applies to the initial weights, and a phase continues from the previous one",
    ("checkpoint.initial_load_path", "checkpoint.initial_load_model_only", "checkpoint.load_step"): (
        "says where the run starts, and a phase continues from the previous one"
    ),
    ("phases",): "a phase cannot have phases",
}


class Phase(Section):
    """A Phase is one [[phases]] table. Its extra fields are sections with the keys that change when it starts."""

    model_config = ConfigDict(extra="allow")

    name: Text
    """The phase's name in the log."""
    start_step: PositiveCount | None = None
    """The phase's first step."""
    start_tokens: TokensOrZero | None = None
    """Start with the first step that begins at or after this many tokens, in place of start_step."""

    @property
    def start(self) -> str:
        """Return the key and the value that start the phase, for use in a message."""
        return f"start_step {self.start_step}" if self.start_step else f"start_tokens {self.start_tokens:,}"
