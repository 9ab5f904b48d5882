"""This module writes a file or a folder under a temporary name and then renames it, so that no reader sees a part.

Nothing here is flushed to disk. Checkpoints must survive a power cut, so they have their own commit.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` if the block ends without an error. Missing parents are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_name(path)
    try:
        with errors_name(path, draft):
            with draft.open("wb") as file:
                yield file
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the content of a file. Text is written as UTF-8."""
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def atomic_folder(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` if the block ends without an error. `path` must be absent or empty.

    A caller that holds a lock can choose the `draft` folder. What a killed process left there is then removed first.
    """
    draft = draft or _draft_name(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def errors_name(path: Path, draft: Path | None = None) -> Iterator[None]:
    """Make the block's OSErrors name `path` if they name only its draft, or no file, as those of a full disk do."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, draft and str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def _draft_name(path: Path) -> Path:
    """Return a hidden name beside `path` that no other writer has. `tempfile` would make it unreadable to others."""
    return path.with_name(f".{path.name[:48]}.{uuid.uuid4().hex}.partial")
