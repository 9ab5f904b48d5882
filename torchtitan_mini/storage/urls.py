"""This module has RemotePath, which names a file or folder in any store that fsspec reaches."""

import errno
import functools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import IO, Any, NamedTuple, Self, TypeVar

from torchtitan_mini.storage.retries import Retries
from torchtitan_mini.storage.store_errors import error_number
from torchtitan_mini.utils.errors import TransientError, UserError

T = TypeVar("T")

ROOT = re.compile(r"[a-zA-Z][\w+.:-]+://[^/]*")
# Protocols other than HTTP put a plain name before an @, such as a user's or a container's.
CREDENTIALS = re.compile(r"(?<=://)[^/@\s:]*:[^@\s]*@|(?:(?<=http://)|(?<=https://))[^/@\s]+@|\?\S*=\S*")
# The pauses add up to a minute. They come on top of the retries of the store's own library.
MAX_RETRIES = 6
OUTAGE_HINT = "(a fault of the store, or of the network)"
# One request fetches a file's header and the first tokens after it.
READ_AHEAD_BYTES = 1 << 13
VERSION_FIELDS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "last_modified")

_roots_that_answered: set[str] = set()


class Entry(NamedTuple):
    """An Entry is what a store's listing says about one file."""

    size: int
    version: str
    """The version changes with the content. It is the store's checksum, or else the time of the last change."""


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(ROOT.match(text))


def url_problem(text: str) -> str | None:
    """Return the reason to refuse a URL, or None. The reason does not repeat the URL, which may hold a secret."""
    if CREDENTIALS.search(text):
        return (
            "a URL must not hold credentials or a query, since it is written to logs and checkpoints. "
            "Give them to the store's library, as with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if "::" in text.partition("://")[0]:
        return "a chain of URLs, with ::, is not supported"
    return None


@dataclass(frozen=True, order=True)
class RemotePath:
    """A RemotePath is a file or folder in a store, with pathlib's method names.

    Like a Path, it raises OSError, whatever the store's library raised. An outage is retried for a while, and is then
    raised as a TransientError.
    """

    text: str
    max_retries: int = field(default=MAX_RETRIES, compare=False, repr=False)

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str | PurePath) -> Self:
        return replace(self, text=f"{self.text}/{name}")

    @property
    def root(self) -> str:
        """Return the protocol with the bucket or the host."""
        return "/".join(self.text.split("/")[:3])

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix

    @property
    def parent(self) -> Self:
        if self.text == self.root:
            return self
        return replace(self, text=self.text.rpartition("/")[0])

    def with_suffix(self, suffix: str) -> Self:
        return self.parent / (self.stem + suffix)

    def resolve(self) -> Self:
        return self

    def without_retries(self) -> Self:
        return replace(self, max_retries=0)

    def exists(self) -> bool:
        return self._type() is not None

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def iterdir(self) -> list[Self]:
        listed = self._request(lambda store, path: store.ls(path, detail=False))
        children = {name.rstrip("/") for name in listed} - {self._path}
        return [self / name.rpartition("/")[2] for name in sorted(children)]

    def entry(self) -> Entry:
        """Ask the store for the file's current size and version."""
        return _entry(self._request(lambda store, path: store.info(path)))

    @property
    def size(self) -> int:
        return self.entry().size

    def files(self) -> dict[str, Entry]:
        """Return all files under this folder, at any depth, by their relative names."""
        found = self._request(lambda store, path: store.find(path, detail=True))
        prefix = f"{self._path}/"
        names = sorted(name for name in found if name.startswith(prefix) and not name.endswith("/"))
        return {name.removeprefix(prefix): _entry(found[name]) for name in names}

    def open(self, mode: str = "rb") -> IO[bytes]:
        """Open the file for reading. Only the ranges that are read are fetched."""
        from torchtitan_mini.storage.range_file import RangeFile

        assert mode == "rb", "write with write_with"
        return RangeFile(self.text, self.size, self.read_range, READ_AHEAD_BYTES)

    def read_bytes(self) -> bytes:
        return self._request(lambda store, path: store.cat_file(path))

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def read_range(self, offset: int, length: int) -> bytes:
        """Read a range that begins within the file."""
        if not length:
            return b""
        return self._request(lambda store, path: store.cat_file(path, start=offset, end=offset + length))

    def write_bytes(self, content: bytes, exclusive: bool = False) -> None:
        """Write the file. With `exclusive`, a store that has conditional writes refuses to replace one."""
        options = {"mode": "create"} if exclusive else {}
        self._write(lambda store, path: store.pipe_file(path, content, **options))

    def write_with(self, fill: Callable[[Any], T]) -> T:
        """Upload what `fill` writes to an open file. After a failure, abort the upload and call `fill` again."""

        def upload(store: Any, path: str) -> T:
            file = store.open(path, "wb")
            try:
                result = fill(file)
                file.close()
                return result
            except BaseException:
                # Otherwise the store keeps the parts, or the file commits them as it is freed.
                with suppress(Exception):
                    file.discard()
                with suppress(Exception):
                    file.closed = True
                raise

        return self._write(upload)

    def copy_to(self, target: "RemotePath") -> None:
        """Copy the file within its store."""
        target._write(lambda store, path: store.cp_file(self._path, path))

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._request(lambda store, path: store.rm_file(path))
        except FileNotFoundError:
            if not missing_ok:
                raise

    def remove_empty_folders(self) -> None:
        """Remove a folder whose files are all deleted. Only a store with real folders, such as SFTP, still has it."""
        if self.exists():
            self._request(lambda store, path: store.rm(path, recursive=True))

    @property
    def _path(self) -> str:
        return _file_system(self.root, os.getpid())._strip_protocol(self.text).rstrip("/")

    def _type(self) -> str | None:
        try:
            return self._request(lambda store, path: store.info(path))["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _write(self, task: Callable[[Any, str], T]) -> T:
        try:
            return self._request(task)
        except FileNotFoundError:
            # A store with real folders needs them created, but a missing bucket must not be created.
            if not RemotePath(self.root + "/").exists():
                raise
            self.parent._request(lambda store, path: store.makedirs(path, exist_ok=True))
            return self._request(task)

    def _request(self, task: Callable[[Any, str], T]) -> T:
        store = _file_system(self.root, os.getpid())

        def try_once() -> T:
            try:
                return task(store, self._path)
            except Exception as cause:
                error = _as_os_error(cause, self.text)
            # Raised outside the handler, the error does not carry the library's own, whose text may hold credentials.
            raise error

        result = Retries(self.text, max_retries=self.max_retries).call(try_once, self._should_retry)
        _roots_that_answered.add(self.root)
        return result

    def _should_retry(self, error: Exception) -> bool:
        """Retry an outage, and a refusal by a store that has served this process: a token may be under renewal."""
        number = getattr(error, "errno", None)
        if number in (errno.EACCES, errno.EINVAL):
            return self.root in _roots_that_answered
        return number == errno.EIO


@functools.cache
def _file_system(root: str, process_id: int) -> Any:
    """Return a process's own fsspec file system, since connections do not survive a fork.

    It caches no listing, since other processes write to the store too.
    """
    import fsspec

    # Cloudflare R2 rejects an upload whose parts differ in size.
    options = {"fixed_upload_size": True} if root.startswith(("s3://", "s3a://")) else {}
    try:
        return fsspec.url_to_fs(root, use_listings_cache=False, skip_instance_cache=True, **options)[0]
    except ImportError as error:
        advice = "Install it with `pip install s3fs`" if root.startswith("s3") else error
        raise UserError(f"{root} needs a package that is not installed. {advice}") from None
    except Exception as error:
        raise UserError(f"{root} cannot be opened: {_describe(error)}") from None


def _entry(details: dict[str, Any]) -> Entry:
    version = next((details[name] for name in VERSION_FIELDS if details.get(name)), "")
    return Entry(details["size"], str(version))


def _as_os_error(error: Exception, url: str) -> OSError:
    text = _describe(error)
    number = error_number(error)
    if number == errno.EIO:
        return TransientError(number, f"{text} {OUTAGE_HINT}", url)
    if number == errno.ENOENT and url.endswith(text):  # The library has named only the path.
        text = os.strerror(number)
    return OSError(number, text, url)


def _describe(error: Exception) -> str:
    """Return the first line of a library's error, without any credentials."""
    text = str(getattr(error, "strerror", None) or error) or type(error).__name__
    return CREDENTIALS.sub("", text.splitlines()[0]).rstrip(".")
