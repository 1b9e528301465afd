"""A `PagedCache`'s file. docs/serving.md has the format."""

import hashlib
import json
import os
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from hyperfuse.nn._cache import cached_model as model
from hyperfuse.nn._cache.page_allocator import PageAllocator, User, freed_count
from hyperfuse.nn._cache.page_pool import PagePool, layers_of, window_of
from hyperfuse.nn._cache.tensor_archive import Reader, Stored, Writer, replacing
from hyperfuse.nn._cache.tier import OPTIONS, STORED, WRITER, Tier, as_byte_rows

_FORMAT, _VERSION = "hyperfuse.PagedCache", 2
# A pool may fill its device, so a copy takes at most these bytes, and this share of it, at once.
_PIECE_BYTES, _LEAST_PIECES = 2**19, 32

FilePath = str | os.PathLike[str]
_Users = list[tuple[User, int, int]]  # With their lengths, and the pages freed behind the window.


# By version: from such a file's content and the stack, to today's content. `_migrations` fills it.
UPGRADES: dict[int, Callable[[dict[str, Any], nn.Module], dict[str, Any]]] = {}


def fingerprint(stack: nn.Module) -> str:
    settings = [number for layer in layers_of(stack) for number in model.settings_of(layer)]
    return model.fingerprint([(settings, model.weights_of(stack))])


def save(path: FilePath, pool: PagePool) -> None:
    tiers = pool.tiers()
    records = torch.cat([tier.records_of_users() for tier in tiers])
    if {*records[:, WRITER][records[:, STORED] > 0].tolist()} - {pool.checksum(), model.UNKNOWN}:
        raise ValueError(
            "cache: expected items that the stack's present weights and settings wrote, got "
            "others. Call its reset_parameters() when the model changes"
        )
    if pool.records.is_cuda:  # Its last calls have now finished.
        for tier in tiers:
            tier.truncate_to_records(None)
        records = torch.cat([tier.records_of_users() for tier in tiers])
    users = [
        [user, length, freed] if (freed := freed_count(row)) else [user, length]
        for tier in tiers
        for user, (length, row) in tier.allocator.histories.items()
    ]
    content: dict[str, Any] = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": fingerprint(pool.stack),
        "users": json.dumps(users),
        "options": json.dumps(records[:, OPTIONS].tolist()),
        "buffers": {},
    }
    digest = _digest(content)
    with replacing(Path(path).resolve()) as file, Writer(file) as archive:
        for key, (name, parts) in enumerate(_parts(pool).items()):
            like, count = parts[0][0], sum(len(numbers) for _, numbers in parts)
            stored = Stored(str(key), like.dtype, (count, *like.shape[1:]))
            with archive.bytes_of(stored) as member:
                for part in parts:
                    _write(member, *part, digest)
            content["buffers"][name] = stored
        archive.write_content(content | {"checksum": digest.hexdigest()})


def load(path: FilePath, pool: PagePool) -> None:
    tiers = pool.tiers()
    with Path(path).open("rb") as file:
        with _blaming(path):
            archive = Reader(file)
            content = _upgraded(archive.read_content(), pool.stack)
            users, options = _parse(content)
        _check_is_of(path, content, users, pool)
        shares = _share_out(path, users, tiers)
        with _undoing(pool), _blaming(path):
            digest = _digest(content)
            for tier, share in zip(tiers, shares, strict=True):
                tier.allocator.reset(share)
            for name, parts in _parts(pool).items():
                with archive.bytes_of(content["buffers"][name]) as member:
                    for part in parts:
                        _read(member, *part, digest)
            if content["checksum"] not in (None, digest.hexdigest()):
                raise ValueError("its checksum does not match")
            writer = pool.checksum()
            for tier, own in zip(tiers, options.split_with_sizes([*map(len, shares)]), strict=True):
                tier.record_users(writer, own)
                tier.clear_unused()


@contextmanager
def _undoing(pool: PagePool) -> Iterator[None]:
    """Takes the users out, and puts them back after an exception, from a nameless file."""
    tiers = pool.tiers()
    allocators = [tier.allocator for tier in tiers]
    parts = [(tier.records, tier.used_pages()) for tier in tiers]
    parts += chain.from_iterable(_parts(pool).values())
    with tempfile.TemporaryFile() as earlier:
        for part in parts:
            _write(earlier, *part)
        earlier.seek(0)
        try:
            for tier, old in zip(tiers, allocators, strict=True):
                tier.allocator = PageAllocator(old.pages, old.page_size, old.most_per_user)
            yield
        except BaseException:
            if pool.allocator is not allocators[-1]:
                pool.empty()
                for part in parts:
                    _read(earlier, *part)
            for tier, old in zip(tiers, allocators, strict=True):
                tier.allocator = old
            raise


def _buffers(pool: PagePool) -> dict[str, Tensor]:
    names = {
        id(buffer): f"layers.{index}.{name}"
        for index, layer in enumerate(pool.layers)
        for name, buffer in layer.named_buffers()
    }
    return dict(zip((names[id(each)] for each in pool.own_tensors()), pool.tensors(), strict=True))


def _parts(pool: PagePool) -> dict[str, list[tuple[Tensor, Tensor]]]:
    """Returns, by buffer, the tensors and rows that a file holds: every tier's pages, or scales."""
    of_tiers = [(iter(tier.pools()), tier.used_pages()) for tier in pool.tiers()]
    return {
        name: [(next(pools), used) for pools, used in of_tiers]
        if buffer.dim() > 1
        else [(buffer, torch.arange(len(buffer), device="cpu"))]
        for name, buffer in _buffers(pool).items()
    }


def _pieces(buffer: Tensor, numbers: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the buffer as rows of bytes, with a few of the numbers at a time."""
    rows = as_byte_rows(buffer)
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


def _parse(content: dict[str, Any]) -> tuple[_Users, Tensor]:
    users = [(user, n, sum(freed)) for user, n, *freed in json.loads(content["users"])]
    are_users = all(
        type(u) in (int, str) and type(n) is type(f) is int and n > 0 for u, n, f in users
    )
    are_tensors = all(type(each) is Stored for each in content["buffers"].values())
    are_distinct = len({user for user, *_ in users}) == len(users)
    if not (are_users and are_tensors and are_distinct and content["model"]):
        raise ValueError("its users or pages are not valid")
    return users, torch.tensor(json.loads(content["options"]), dtype=torch.int64, device="cpu")


def _check_is_of(path: FilePath, content: dict[str, Any], users: _Users, pool: PagePool) -> None:
    saved, allocator, window = content["buffers"], pool.allocator, window_of(pool.stack)
    if content["model"] != fingerprint(pool.stack):
        raise ValueError(f"path: expected a cache of this model, got another model's in {path}")
    if (got := _layout(saved)) != (expected := _layout(_buffers(pool))):
        raise ValueError(
            f"path: expected this cache's {min(expected - got, default='fewer buffers')}, "
            f"got {min(got - expected, default='none')} in {path}"
        )
    pages = sum(allocator.pages_for(length) - freed for _, length, freed in users)
    if any(len(each.shape) > 1 and each.shape[0] != pages for each in saved.values()):
        raise _not_a_cache(path, "its users and pages do not match")
    if any(not 0 <= freed <= allocator.count_behind(n, window) for _, n, freed in users):
        raise _not_a_cache(path, "it lacks pages that this stack can see")


def _share_out(path: FilePath, users: _Users, tiers: list[Tier]) -> list[_Users]:
    """Returns each tier's users. The device gets the most recent that fit."""
    allocator = tiers[-1].allocator
    entries = [allocator.pages_for(length) for _, length, _ in users]
    counts = [count - freed for count, (*_, freed) in zip(entries, users, strict=True)]
    shares: list[_Users] = []
    end = len(users)
    for tier in reversed(tiers):
        begin = end - bisect_right([*accumulate(reversed(counts[:end]))], tier.allocator.pages)
        shares.insert(0, users[begin:end])
        end = begin
    if end or max(entries, default=0) > allocator.most_per_user:
        room = " and ".join(str(tier.allocator.pages) for tier in reversed(tiers))
        raise ValueError(
            f"path: expected at most {room} pages, and {allocator.most_per_user} for "
            f"a user, got {sum(counts)} and {max(entries)} in {path}"
        )
    return shares


def _layout(buffers: dict[str, Any]) -> set[str]:
    return {
        f"{name} of {buffer.dtype} {list(buffer.shape[len(buffer.shape) > 1 :])}"
        for name, buffer in buffers.items()
    }
