"""What a job remembers across its restarts. It lives in the environment, which outlasts an exec."""

import json
import os
import time
from dataclasses import asdict, dataclass, field

from torchtitan_mini.utils.variables import ATTEMPT_VARIABLE


@dataclass(frozen=True)
class Attempt:
    began: float = field(default_factory=time.time)
    """When the job's first attempt did."""
    restarts: int = 0
    failed_at: str = ""
    """Where the last failure was, such as "in step 5"."""
    failures_there: int = 0
    """In a row."""

    @classmethod
    def present(cls) -> "Attempt":
        return cls(**json.loads(os.environ.get(ATTEMPT_VARIABLE, "{}")))

    def pass_on(self) -> None:
        os.environ[ATTEMPT_VARIABLE] = json.dumps(asdict(self))

    def after_failure(self, place: str) -> "Attempt":
        earlier = self.failures_there if place and place == self.failed_at else 0
        return Attempt(self.began, self.restarts + 1, place, earlier + 1)
