"""One live job to a folder. The kernel frees the lock when its holder ends, however that happens."""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from torchtitan_mini.checkpoint.folder import checkpoint_folder
from torchtitan_mini.config.schema import Config
from torchtitan_mini.errors import UserError
from torchtitan_mini.paths import user_path

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
# The ranks of a job that was just killed take a moment to go.
WAIT_SECONDS = 2


@contextmanager
def hold_folders(config: Config) -> Iterator[None]:
    with ExitStack() as stack:
        for key, folder in _folders(config).items():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((folder / LOCK_FILE).open("a+", encoding="utf-8"))
                _acquire(file, key)
                file.truncate(0)
                print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
            except OSError as error:
                raise UserError(f"{key}: cannot write to {folder}: {error.strerror}") from None
        yield


def require_free_folders(config: Config) -> None:
    """For the launcher, which leaves the holding to rank 0."""
    if any((folder / LOCK_FILE).exists() for folder in _folders(config).values()):
        with hold_folders(config):
            pass


def _folders(config: Config) -> dict[str, Path]:
    dump, checkpoints = user_path(config.job.dump_folder), checkpoint_folder(config)
    lies_apart = config.checkpoint.enable and not checkpoints.resolve().is_relative_to(dump.resolve())
    return {"job.dump_folder": dump} | ({"checkpoint.folder": checkpoints} if lies_apart else {})


def _acquire(file: TextIO, key: str) -> None:
    folder, deadline = Path(file.name).parent, time.monotonic() + WAIT_SECONDS
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                file.seek(0)
                raise UserError(
                    f"{key}: another job is running in {folder} ({file.read().strip()}). "
                    "Stop that, or choose another folder"
                ) from None
            time.sleep(0.05)
        except OSError as error:
            return log.warning(f"{folder} cannot be locked ({error.strerror}), so a second job there would go unseen")
