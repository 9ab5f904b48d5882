"""One live job to a folder. The kernel frees the lock when its holder ends, however that happens.

A network file system may keep the lock of a node that has died, and a store has no locks. Leases cover both.
"""

import hashlib
import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from torchtitan_mini.checkpoint import lease
from torchtitan_mini.config.schema import Config
from torchtitan_mini.utils.errors import UserError, prefixed
from torchtitan_mini.utils.paths import Location
from torchtitan_mini.utils.urls import Url

log = logging.getLogger(__name__)

LOCK_FILE, ID_FILE = ".lock", ".id"
# The ranks of a job that was just killed take a moment to go.
WAIT_SECONDS = 2
# The first release does not renew its lock, and so must not be taken for dead.
RENEWS = "It renews this file's time while it runs."


@contextmanager
def hold_folders(config: Config) -> Iterator[None]:
    with ExitStack() as stack:
        for key, folder in _folders(config).items():
            with prefixed(f"{key}: "):
                try:
                    if isinstance(folder, Url):
                        stack.enter_context(lease.holding_lease(folder, _identity(config.dump_folder)))
                    else:
                        _lock(folder, stack)
                except OSError as error:
                    raise UserError(f"cannot write to {folder}: {error.strerror}") from None
        yield


def require_free_folders(config: Config) -> None:
    """For the launcher, which leaves the holding to rank 0."""
    if any(isinstance(folder, Url) or (folder / LOCK_FILE).exists() for folder in _folders(config).values()):
        with hold_folders(config):
            pass


def _folders(config: Config) -> dict[str, Location]:
    dump, checkpoints = config.dump_folder, config.checkpoint_folder
    # Also inside the dump folder, where a job with another dump folder could name it.
    is_another = config.checkpoint.enable and checkpoints.resolve() != dump.resolve()
    return {"job.dump_folder": dump, **({"checkpoint.folder": checkpoints} if is_another else {})}


def _identity(dump_folder: Path) -> str:
    """Two machines may each have a folder of one name, and a copy of a folder is another."""
    if not (file := dump_folder / ID_FILE).exists() or not file.stat().st_size:
        file.write_text(uuid.uuid4().hex, encoding="utf-8")
    return hashlib.sha256(file.read_bytes() + os.fsencode(dump_folder.resolve())).hexdigest()


def _lock(folder: Path, stack: ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (file := folder / LOCK_FILE).open("a+", encoding="utf-8") as opened:
        opened.seek(0)
        holder, _, promise = opened.read().strip().partition("\n")
    if not _acquire(file, stack):
        is_elsewhere = promise == RENEWS and not holder.endswith(f" on {socket.gethostname()}")
        if is_elsewhere and lease.has_expired(folder, holder, lambda: _status(file).st_mtime_ns):
            log.warning(f"{holder} has shown no sign of life, so this job takes over its lock on {folder}")
            file.unlink()
        if not (is_elsewhere and _acquire(file, stack)):
            raise lease.running_in(folder, holder)
    file.write_text(f"{lease.this_process()}\n{RENEWS}\n", encoding="utf-8")
    stack.enter_context(lease.renewing(folder, partial(_renew, folder), _confirm))


def _renew(folder: Path) -> None:
    _confirm(folder)
    os.utime(folder / LOCK_FILE)


def _confirm(folder: Path) -> int:
    with suppress(FileNotFoundError):
        # A job that finds the lock taken may have emptied the file.
        if (holder := (folder / LOCK_FILE).read_text("utf-8").partition("\n")[0]) not in ("", lease.this_process()):
            raise lease.Taken(f"another job has taken over {folder} ({holder})")
    return 0


def _acquire(file: Path, stack: ExitStack) -> bool:
    try:
        # A lock that is only a file would outlive a job that was killed.
        stack.enter_context(FileLock(file, WAIT_SECONDS, fallback_to_soft=False))
    except Timeout:
        return False
    except (OSError, NotImplementedError) as error:
        log.warning(f"{file.parent} cannot be locked ({error}), so a second job there would go unseen")
    return True


def _status(file: Path) -> os.stat_result:
    with file.open("rb") as opened:  # NFS answers a plain stat from its cache.
        return os.fstat(opened.fileno())
