"""A `PagedCache`'s file. docs/serving.md has the format."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from hyperfuse.nn._cache import cached_model as model
from hyperfuse.nn._cache.page_allocator import PageAllocator, User
from hyperfuse.nn._cache.page_pool import OPTIONS, STORED, WRITER, PagePool, layers_of
from hyperfuse.nn._cache.tensor_archive import Reader, Stored, Writer, replacing

_FORMAT, _VERSION = "hyperfuse.PagedCache", 2
# A pool may fill its device, so a copy takes at most these bytes, and this share of it, at once.
_PIECE_BYTES, _LEAST_PIECES = 2**19, 32

FilePath = str | os.PathLike[str]


# By version: from such a file's content and the stack, to today's content. `_migrations` fills it.
UPGRADES: dict[int, Callable[[dict[str, Any], nn.Module], dict[str, Any]]] = {}


def fingerprint(stack: nn.Module) -> str:
    settings = [number for layer in layers_of(stack) for number in model.settings_of(layer)]
    return model.fingerprint([(settings, model.weights_of(stack))])


def save(path: FilePath, pool: PagePool) -> None:
    buffers, allocator = _buffers(pool), pool.allocator
    records = pool.records_of_users()
    if {*records[:, WRITER][records[:, STORED] > 0].tolist()} - {pool.checksum(), model.UNKNOWN}:
        raise ValueError(
            "cache: expected items that the stack's present weights and settings wrote, got "
            "others. Call its reset_parameters() when the model changes"
        )
    if pool.records.is_cuda:  # Its last calls have now finished.
        pool.truncate_to_records(None)
        records = pool.records_of_users()
    used = torch.from_numpy(allocator.used_pages()).long()
    content: dict[str, Any] = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": fingerprint(pool.stack),
        "users": json.dumps([[user, length] for user, (length, _) in allocator.histories.items()]),
        "options": json.dumps(records[:, OPTIONS].tolist()),
        "buffers": {},
    }
    digest = _digest(content)
    with replacing(Path(path).resolve()) as file, Writer(file) as archive:
        for key, (name, buffer) in enumerate(buffers.items()):
            numbers = _rows(buffer, used)
            stored = Stored(str(key), buffer.dtype, (len(numbers), *buffer.shape[1:]))
            with archive.bytes_of(stored) as member:
                _write(member, buffer, numbers, digest)
            content["buffers"][name] = stored
        archive.write_content(content | {"checksum": digest.hexdigest()})


def load(path: FilePath, pool: PagePool) -> None:
    buffers = _buffers(pool)
    with Path(path).open("rb") as file:
        with _blaming(path):
            archive = Reader(file)
            content = _upgraded(archive.read_content(), pool.stack)
            users, options = _parse(content)
        used = torch.arange(_check_fits(path, content, users, pool), device="cpu")
        with _undoing(pool), _blaming(path):
            digest = _digest(content)
            for name, buffer in buffers.items():
                with archive.bytes_of(content["buffers"][name]) as member:
                    _read(member, buffer, _rows(buffer, used), digest)
            if content["checksum"] not in (None, digest.hexdigest()):
                raise ValueError("its checksum does not match")
            pool.allocator.reset(users)
            pool.record_users(pool.checksum(), options)
            pool.clear_unused()


@contextmanager
def _undoing(pool: PagePool) -> Iterator[None]:
    """Takes the users out, and puts them back after an exception, from a nameless file."""
    allocator, tensors = pool.allocator, (pool.records, *pool.tensors())
    used = torch.from_numpy(allocator.used_pages()).long()
    with tempfile.TemporaryFile() as earlier:
        for tensor in tensors:
            _write(earlier, tensor, _rows(tensor, used))
        earlier.seek(0)
        try:
            pool.allocator = PageAllocator(
                allocator.pages, allocator.page_size, allocator.most_per_user
            )
            yield
        except BaseException:
            if pool.allocator is not allocator:
                pool.empty()
                for tensor in tensors:
                    _read(earlier, tensor, _rows(tensor, used))
                pool.allocator = allocator
            raise


def _buffers(pool: PagePool) -> dict[str, Tensor]:
    names = {
        id(buffer): f"layers.{index}.{name}"
        for index, layer in enumerate(pool.layers)
        for name, buffer in layer.named_buffers()
    }
    return dict(zip((names[id(each)] for each in pool.own_tensors()), pool.tensors(), strict=True))


def _rows(buffer: Tensor, pages: Tensor) -> Tensor:
    """Returns the rows that a file holds: these pages of a pool, and every scale."""
    return pages if buffer.dim() > 1 else torch.arange(len(buffer), device="cpu")


def _pieces(buffer: Tensor, numbers: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the buffer as rows of bytes, with a few of the numbers at a time."""
    rows = buffer.data.view(len(buffer), -1).view(torch.uint8)
    step = max(min(_PIECE_BYTES // rows.shape[1], len(rows) // _LEAST_PIECES), 1)
    for first in range(0, len(numbers), step):
        yield rows, numbers[first : first + step].to(rows.device)


def _write(file: IO[bytes], buffer: Tensor, numbers: Tensor, digest: Any = None) -> None:
    for rows, part in _pieces(buffer, numbers):
        data = rows.index_select(0, part).cpu().view(-1).numpy().data
        file.write(data)
        if digest is not None:
            digest.update(data)


def _read(file: IO[bytes], buffer: Tensor, numbers: Tensor, digest: Any = None) -> None:
    for rows, part in _pieces(buffer, numbers):
        data = bytearray(file.read(len(part) * rows.shape[1]))
        values = torch.frombuffer(data, dtype=torch.uint8).view(len(part), rows.shape[1])
        rows.index_copy_(0, part, values.to(rows.device))
        if digest is not None:
            digest.update(data)


def _digest(content: dict[str, Any]) -> Any:
    texts = (content[key] for key in ("model", "users", "options"))
    return hashlib.sha256("".join(texts).encode())


@contextmanager
def _blaming(path: FilePath) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise torch.OutOfMemoryError(f"Out of memory while loading {path}") from error
    except Exception as error:  # A foreign file can fail in any way.
        if "can't allocate memory" in str(error):
            raise torch.OutOfMemoryError(f"Out of memory while loading {path}") from error
        raise _not_a_cache(path, error) from error


def _not_a_cache(path: FilePath, reason: object) -> ValueError:
    cause = str(reason).partition("\n")[0]
    return ValueError(
        f"path: expected a whole file from PagedCache.save, got {path} ({cause:.100})"
    )


def _upgraded(content: Any, stack: nn.Module) -> dict[str, Any]:
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError("it holds something else")
    if content["version"] in UPGRADES:
        return UPGRADES[content["version"]](content, stack)
    if content["version"] != _VERSION:
        raise ValueError(
            f"it has version {content['version']}, and this release reads up to {_VERSION}"
        )
    return content


def _parse(content: dict[str, Any]) -> tuple[list[tuple[User, int]], Tensor]:
    users = [(user, length) for user, length in json.loads(content["users"])]
    are_users = all(type(u) in (int, str) and type(n) is int and n > 0 for u, n in users)
    are_tensors = all(type(each) is Stored for each in content["buffers"].values())
    if not (are_users and are_tensors and len(dict(users)) == len(users) and content["model"]):
        raise ValueError("its users or pages are not valid")
    return users, torch.tensor(json.loads(content["options"]), dtype=torch.int64, device="cpu")


def _check_fits(
    path: FilePath, content: dict[str, Any], users: list[tuple[User, int]], pool: PagePool
) -> int:
    """Returns the number of the file's pages."""
    saved, allocator = content["buffers"], pool.allocator
    if content["model"] != fingerprint(pool.stack):
        raise ValueError(f"path: expected a cache of this model, got another model's in {path}")
    if (got := _layout(saved)) != (expected := _layout(_buffers(pool))):
        raise ValueError(
            f"path: expected this cache's {min(expected - got, default='fewer buffers')}, "
            f"got {min(got - expected, default='none')} in {path}"
        )
    counts = [allocator.pages_for(length) for _, length in users]
    if any(len(each.shape) > 1 and each.shape[0] != sum(counts) for each in saved.values()):
        raise _not_a_cache(path, "its users and pages do not match")
    if sum(counts) > allocator.pages or max(counts, default=0) > allocator.most_per_user:
        raise ValueError(
            f"path: expected at most {allocator.pages} pages, and {allocator.most_per_user} for "
            f"a user, got {sum(counts)} and {max(counts)} in {path}"
        )
    return sum(counts)


def _layout(buffers: dict[str, Any]) -> set[str]:
    return {
        f"{name} of {buffer.dtype} {list(buffer.shape[len(buffer.shape) > 1 :])}"
        for name, buffer in buffers.items()
    }
