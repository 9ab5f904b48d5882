"""This module opens, verifies and reads a checkpoint, with no process group. Nothing in its files can run as code."""

import hashlib
import io
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import EnumType
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from torchtitan_mini.checkpoint.folder import newest_step
from torchtitan_mini.checkpoint.index import STAND_INS, overlaps
from torchtitan_mini.checkpoint.manifest import (
    MANIFEST,
    ORIGIN_FOLDER,
    TOKENIZER_FOLDER,
    CorruptCheckpointError,
    Manifest,
    read_manifest,
    unreadable,
)
from torchtitan_mini.data import Tokenizer, load_tokenizer
from torchtitan_mini.model.args import ModelArgs
from torchtitan_mini.storage.downloads import on_this_machine
from torchtitan_mini.storage.paths import Location, blocks_of, existing_folder, read_range, size_of
from torchtitan_mini.utils.errors import UserError

INDEX = ".metadata"
OPTIMIZER_PREFIX = "optimizer."
CALLBACK_PREFIX = "callbacks."
# Every tensor whose name starts otherwise is one of the model's.
STATE_PREFIXES = (OPTIMIZER_PREFIX, CALLBACK_PREFIX)


@dataclass
class TensorFiles:
    """TensorFiles reads the tensors in a folder of torch.distributed.checkpoint's format."""

    path: Location

    def tensor_names(self) -> list[str]:
        return list(self._index.state_dict_metadata)

    def describe(self, name: str) -> Tensor:
        """Return a tensor on the meta device that has the stored tensor's shape and dtype."""
        entry = self._index.state_dict_metadata.get(name)
        if not hasattr(entry, "size"):
            raise UserError(f"{self.path} holds no tensor {name}")
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def tensor(self, name: str) -> Tensor:
        """Return a whole tensor on the CPU, whatever layout saved it."""
        whole = torch.empty_like(self.describe(name), device="cpu")
        self.read_into(name, whole, tuple(slice(0, size) for size in whole.shape))
        return whole

    def read_into(self, name: str, target: Tensor, box: tuple[slice, ...]) -> None:
        """Fill `target` with the part `box` of a stored tensor, reading only the chunks that overlap it."""
        for offsets, in_target, in_chunk in overlaps(self._index.state_dict_metadata[name].chunks, box):
            target[in_target].copy_(self._read_chunk(name, offsets)[in_chunk])

    def _read_chunk(self, name: str, offsets: torch.Size) -> Tensor:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        file_range = self._index.storage_data[MetadataIndex(name, offsets)]
        stored = self._read(file_range.relative_path, file_range.offset, file_range.length)
        try:
            return torch.load(stored, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{self.path / file_range.relative_path}: {name} is no plain tensor") from None
        except (RuntimeError, EOFError, ValueError):
            raise UserError(f"{self.path / file_range.relative_path}: {name} is cut short or garbled") from None

    @cached_property
    def _index(self) -> Any:
        self._verify_file(INDEX)
        try:
            return _IndexUnpickler(self._read(INDEX)).load()
        except (pickle.UnpicklingError, EOFError, ValueError, TypeError) as error:
            raise UserError(f"{self.path / INDEX}: {error}") from None

    def _read(self, name: str, offset: int = 0, length: int = -1) -> io.BytesIO:
        try:
            file = self._file(name)
            return io.BytesIO(file.read_bytes() if length < 0 else read_range(file, offset, length))
        except OSError as error:
            raise unreadable(self.path / name, error) from None

    def _file(self, name: str) -> Location:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CorruptCheckpointError(f"{self.path} refers to {name}, which is not one of its files")
        return self.path / name

    def _verify_file(self, name: str) -> None:
        """Do nothing, since torch's format has no checksums."""


@dataclass
class Checkpoint(TensorFiles):
    """A Checkpoint is a step's folder that this project saved. Its manifest has a checksum of every file."""

    manifest: Manifest

    @property
    def args(self) -> ModelArgs:
        return ModelArgs(**self.manifest.shape)

    @property
    def reference(self) -> dict[str, Any]:
        """Return the record by which a branch or an average says that it comes from this checkpoint."""
        path = os.path.abspath(self.path) if isinstance(self.path, Path) else str(self.path)
        return {"path": path, "run_id": self.manifest.run_id, "step": self.manifest.step}

    def link_into(self, folder: Path) -> None:
        """Hard-link the files into a folder, so that they outlive this checkpoint. Copy them where links fail."""
        files = {MANIFEST: self.path / MANIFEST} | {name: self._file(name) for name in self.manifest.files}
        for name, file in files.items():
            assert isinstance(file, Path), "a store has no links"
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(file.resolve(), folder / name)
            except OSError:
                shutil.copyfile(file, folder / name)

    def tokenizer(self, eos_id: int | None = None) -> Tokenizer | None:
        """Load the run's tokenizer. Return None for a run on token files that named none."""
        if self.manifest.tokenizer is None:
            return None
        self.verify_tokenizer()
        saved = self.manifest.tokenizer
        with on_this_machine(self.path / TOKENIZER_FOLDER) as folder:
            return load_tokenizer(str(folder), saved["eos_id"]).as_trained(saved["fingerprint"], eos_id)

    def origin_files(self) -> dict[str, bytes]:
        """Return the files, other than weights and tokenizer, of the Hugging Face model that the run began from."""
        names = [name for name in self.manifest.files if name.startswith(f"{ORIGIN_FOLDER}/")]
        for name in names:
            self._verify_file(name)
        return {Path(name).name: self._read(name).getvalue() for name in names}

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Raise CorruptCheckpointError if a file is not as it was written. Each of `shares` ranks checks one share."""
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(self._verify_file, list(self.manifest.files)[share::shares]))

    def verify_tokenizer(self) -> None:
        for name in self.manifest.files:
            if name.startswith(f"{TOKENIZER_FOLDER}/"):
                self._verify_file(name)

    def weight_names(self) -> list[str]:
        return [name for name in self.tensor_names() if not name.startswith(STATE_PREFIXES)]

    def _file(self, name: str) -> Location:
        if name not in self.manifest.files:
            raise CorruptCheckpointError(f"{self.path} refers to {name}, which is not one of its files")
        return super()._file(name)

    def _verify_file(self, name: str) -> None:
        path = self._file(name)
        written = self.manifest.files[name]
        try:
            size = size_of(path)
            if size != written["bytes"]:
                raise CorruptCheckpointError(f"{path} has {size:,} bytes, but {written['bytes']:,} were written")
            digest = hashlib.sha256()
            for block in blocks_of(path, size):
                digest.update(block)
            if digest.hexdigest() != written["sha256"]:
                raise CorruptCheckpointError(f"{path} does not match its checksum")
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{path} is missing") from None
        except OSError as error:
            raise unreadable(path, error) from None


def open_checkpoint(path: str | Location) -> Checkpoint:
    """Open a step's folder, or the newest step of a dump or checkpoint folder. Only the manifest is verified."""
    path = newest_step(existing_folder(path))
    if not (path / MANIFEST).exists():
        raise UserError(f"{path} is not a checkpoint of torchtitan-mini: it has no {MANIFEST}")
    return Checkpoint(path, read_manifest(path))


def _enum_member(owner: Any, name: str) -> Any:
    """Return an enum's member, and refuse any other attribute. Early versions of Python 3.11 pickle one as getattr."""
    if not isinstance(owner, EnumType) or name not in owner.__members__:
        raise pickle.UnpicklingError("names builtins.getattr, which is not allowed in a checkpoint and was not run")
    return owner.__members__[name]


class _IndexUnpickler(pickle.Unpickler):
    """This unpickler loads only the classes of an index. torch's own reader would run whatever the pickle names."""

    ALLOWED = {
        "torch.distributed.checkpoint.metadata": {
            *("Metadata", "MetadataIndex", "TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
            *("BytesStorageMetadata", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        },
        "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
        "torch.serialization": {"_get_layout"},
        "torch": {"Size", *(name for name, value in vars(torch).items() if type(value) is torch.dtype)},
    }

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":  # torchtitan's index records its folder.
            return PurePosixPath
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if (module, name) in STAND_INS:
            return STAND_INS[module, name]
        if name not in self.ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"names {module}.{name}, which is not allowed in a checkpoint and was not run")
        return super().find_class(module, name)
