"""Files in `torch.save`'s format, written and read a piece at a time."""

import fcntl
import hashlib
import io
import math
import os
import pickle
import stat
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from hyperfuse._torch.private import rebuild_tensor

_STORAGE_TYPES = {
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "UntypedStorage": torch.uint8,
}


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    elements: int


class Stored:
    """A contiguous tensor, whose bytes are the archive's member `key`."""

    def __init__(self, key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.key, self.dtype, self.shape = key, dtype, shape
        self.bytes = math.prod(shape) * dtype.itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        strides = torch.empty(self.shape, device="meta").stride()
        storage = _Storage(self.key, torch.uint8, self.bytes)
        hooks: OrderedDict[int, Any] = OrderedDict()
        arguments = storage, 0, self.shape, strides, False, hooks, self.dtype
        return rebuild_tensor, arguments


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, _Storage):
            return None
        return "storage", torch.UntypedStorage, obj.key, "cpu", obj.elements


class _Unpickler(pickle.Unpickler):
    """It gives a `Stored` for each tensor, and runs nothing that the file names."""

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(pid[2], pid[1], pid[4])

    def find_class(self, module: str, name: str) -> Any:
        if name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return _stored
        if name == "OrderedDict":
            return OrderedDict
        dtype = _STORAGE_TYPES.get(name, vars(torch).get(name))
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"it holds a {module}.{name}")
        return dtype


def _stored(storage: _Storage, offset: int, shape: Any, _strides: Any, *others: Any) -> Stored:
    dtypes = [each for each in others if isinstance(each, torch.dtype)]
    stored = Stored(storage.key, (*dtypes, storage.dtype)[0], tuple(shape))
    if offset or not shape or stored.bytes != storage.elements * storage.dtype.itemsize:
        raise ValueError("its pages are not valid")
    return stored


class Writer(zipfile.ZipFile):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, "w")

    def bytes_of(self, stored: Stored) -> IO[bytes]:
        return self.open(f"archive/data/{stored.key}", "w", force_zip64=True)

    def write_content(self, content: dict[str, Any]) -> None:
        pickled = io.BytesIO()
        _Pickler(pickled, protocol=2).dump(content)
        for name, data in (
            ("data.pkl", pickled.getvalue()),
            ("byteorder", b"little"),
            ("version", b"3\n"),
        ):
            self.writestr(f"archive/{name}", data)


class Reader(zipfile.ZipFile):
    """Each member's CRC is checked when its last byte is read."""

    def bytes_of(self, stored: Stored) -> IO[bytes]:
        name = self._name(f"data/{stored.key}")
        if self.getinfo(name).file_size != stored.bytes:
            raise ValueError(f"{name} has the wrong size")
        return self.open(name)

    def read_content(self) -> Any:
        return _Unpickler(io.BytesIO(self.read(self._name("data.pkl")))).load()

    def _name(self, member: str) -> str:
        return f"{self.namelist()[0].partition('/')[0]}/{member}"


@contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """Yields a file that takes `target`'s place and mode once it is whole. A new one is private.

    Until then it has one name for each target, so the next writer removes what a killed one left.
    """
    partial = target.with_name(f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()}.partial")
    with _create_locked(partial) as file:
        try:
            yield file
            file.flush()
            with suppress(FileNotFoundError):
                earlier = target.stat()
                with suppress(PermissionError):
                    os.fchown(file.fileno(), -1, earlier.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))
            os.fsync(file.fileno())
            partial.replace(target)
        finally:
            if _is_named(file, partial):
                partial.unlink()


def _create_locked(path: Path) -> IO[bytes]:
    """Waits for a living writer of that file."""
    while True:
        try:
            file: IO[bytes] = os.fdopen(
                os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            )
        except FileExistsError:
            with suppress(FileNotFoundError), open(path, "rb", opener=_not_following) as left:
                fcntl.flock(left, fcntl.LOCK_EX)
                if _is_named(left, path):
                    path.unlink()
            continue
        fcntl.flock(file, fcntl.LOCK_EX)
        if _is_named(file, path):
            return file
        file.close()


def _not_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW)


def _is_named(file: IO[bytes], path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.lstat())
    return False
