"""What tokenizers and streams both need to know of the Hugging Face hub."""

import re

HOW_TO_LOG_IN = "accept its terms on its hub page, then log in with `hf auth login` or set HF_TOKEN"


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not name.lower().endswith((".model", ".json"))


def http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
