"""This module locks a job's folders, so that no second job writes to them.

The kernel frees a file lock when its process dies. But a network file system may keep the lock of a dead node, and an
object store has no locks. For those two cases, the holder also renews a lease.
"""

import fcntl
import hashlib
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from torchtitan_mini.config.schema import Config
from torchtitan_mini.metrics.run_folder import LOCK_FILE
from torchtitan_mini.runtime import inherited
from torchtitan_mini.storage import lease
from torchtitan_mini.storage.paths import Location
from torchtitan_mini.storage.urls import RemotePath
from torchtitan_mini.utils.errors import UserError, prefixed

log = logging.getLogger(__name__)

ID_FILE = ".id"
# The ranks of a job that was just killed take a moment to exit.
WAIT_SECONDS = 2
POLL_SECONDS = 0.05

# This maps each file that this process has locked to its descriptor.
_descriptors: dict[str, int] = {}
_handed_over: list[ExitStack] = []


@contextmanager
def hold_folders(config: Config) -> Iterator[None]:
    """Keep other jobs out of the dump folder and the checkpoint folder."""
    with ExitStack() as stack:
        for key, folder in _folders(config).items():
            with prefixed(f"{key}: "):
                try:
                    if isinstance(folder, RemotePath):
                        stack.enter_context(lease.holding_lease(folder, _identity(config.dump_folder)))
                    else:
                        _lock(folder, stack)
                except OSError as error:
                    raise UserError(f"cannot write to {folder}: {error.strerror}") from None
        yield


def hand_over(held: ExitStack) -> None:
    """Keep the folders locked across the exec that starts the next phase, which then takes the locks over."""
    _handed_over.append(held.pop_all())
    inherited.put("descriptors", _descriptors)


def require_free_folders(config: Config) -> None:
    """Refuse folders that another job has locked. The launcher only checks, and rank 0 then takes the locks."""
    if any(isinstance(folder, RemotePath) or (folder / LOCK_FILE).exists() for folder in _folders(config).values()):
        with hold_folders(config):
            pass


def _folders(config: Config) -> dict[str, Location]:
    folders: dict[str, Location] = {"job.dump_folder": config.dump_folder}
    # The checkpoints get their own lock even inside the dump folder, since another job could name them directly.
    if config.checkpoint.enable and config.checkpoint_folder.resolve() != config.dump_folder.resolve():
        folders["checkpoint.folder"] = config.checkpoint_folder
    return folders


def _identity(dump_folder: Path) -> str:
    """Return an id of the dump folder. A copy has another id, and so has the same path on another machine."""
    file = dump_folder / ID_FILE
    if not file.exists() or not file.stat().st_size:
        file.write_text(uuid.uuid4().hex, encoding="utf-8")
    return hashlib.sha256(file.read_bytes() + os.fsencode(dump_folder.resolve())).hexdigest()


def _lock(folder: Path, stack: ExitStack) -> None:
    """Lock a folder until `stack` closes. A lock from another host is taken over once it is no longer renewed."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / LOCK_FILE
    if not _acquire(file, stack):
        holder = _holder(file)
        is_elsewhere = bool(holder) and not holder.endswith(f" on {socket.gethostname()}")
        if is_elsewhere and lease.has_expired(folder, holder, lambda: _status(file).st_mtime_ns):
            log.warning(f"{holder} has shown no sign of life, so this job takes over its lock on {folder}")
            file.unlink()
        if not (is_elsewhere and _acquire(file, stack)):
            raise lease.running_in(folder, holder)
    file.write_text(f"{lease.this_process()}\n", encoding="utf-8")
    stack.enter_context(lease.renewing(folder, partial(_renew, folder), _confirm))


def _renew(folder: Path) -> None:
    _confirm(folder)
    os.utime(folder / LOCK_FILE)


def _confirm(folder: Path) -> int:
    """Raise if another job has taken over the lock."""
    holder = _holder(folder / LOCK_FILE)
    if holder not in ("", lease.this_process()):
        raise lease.LeaseLostError(f"another job has taken over {folder} ({holder})")
    return 0


def _holder(file: Path) -> str:
    with suppress(FileNotFoundError):
        return file.read_text(encoding="utf-8").partition("\n")[0]
    return ""


def _acquire(file: Path, stack: ExitStack) -> bool:
    """Lock the file, unless another job has. This calls flock itself, since the descriptor has to outlive an exec."""
    handed_over = inherited.get("descriptors") or {}
    if str(file) in handed_over:
        descriptor = handed_over.pop(str(file))
        os.set_inheritable(descriptor, False)
        inherited.put("descriptors", handed_over)
    else:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        is_locked = _flock(descriptor)
    except OSError as error:
        log.warning(f"{file.parent} cannot be locked ({error}), so a second job there is noticed only at a save")
        os.close(descriptor)
        return True
    if not is_locked:
        os.close(descriptor)
        return False
    _descriptors[str(file)] = descriptor
    stack.callback(_release, file)
    return True


def _flock(descriptor: int) -> bool:
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(POLL_SECONDS)
    return False


def _release(file: Path) -> None:
    descriptor = _descriptors.pop(str(file))
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may still have the file open.
    os.close(descriptor)


def _status(file: Path) -> os.stat_result:
    with file.open("rb") as opened:  # NFS answers a plain stat from its cache.
        return os.fstat(opened.fileno())
