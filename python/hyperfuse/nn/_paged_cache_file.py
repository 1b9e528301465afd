"""A `PagedCache`'s file. docs/serving.md has the format."""

import hashlib
import json
import os
import uuid
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.serialization import config

from hyperfuse.nn._hstu import HSTULayer
from hyperfuse.nn._page_allocator import PageAllocator, User

_FORMAT, _VERSION = "hyperfuse.PagedCache", 1
_GATHERED_BYTES = 2**26  # At a time, since the pool may fill its device.

FilePath = str | os.PathLike[str]


def fingerprint(layers: Iterable[HSTULayer]) -> str:
    """Of the weights and settings that decide the keys and values."""
    digest = hashlib.sha256()
    for layer in layers:
        sizes = layer.heads, layer.kv_heads, layer.qk_dim, layer.v_dim
        settings = [layer._settings[name] for name in ("alpha", "scale", "causal", "max_attn_len")]
        numbers = *sizes, layer.silu_on_u_only, layer.bucket_divisor, *settings
        digest.update(np.array(numbers, np.float64).tobytes())
        for weight in layer.parameters():
            local = weight.to_local() if hasattr(weight, "to_local") else weight
            digest.update(local.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save(path: FilePath, allocator: PageAllocator, buffers: dict[str, Tensor], model: str) -> None:
    allocator.check_is_idle()
    histories = allocator.histories
    numbers = np.frombuffer(b"".join(pages for _, pages in histories.values()), np.int32)
    used = torch.from_numpy(numbers.astype(np.int64))
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": model,
        "users": json.dumps([[user, length] for user, (length, _) in histories.items()]),
        "buffers": {
            name: _gather(buffer, used) if _is_paged(name) else buffer.cpu()
            for name, buffer in buffers.items()
        },
    }
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file, config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: FilePath, allocator: PageAllocator, buffers: dict[str, Tensor], model: str) -> None:
    allocator.check_is_idle()
    saved_model, users, saved = _read(path)
    if saved_model != model:
        raise ValueError(f"path: expected a cache of this model, got another model's in {path}")
    if (got := _layout(saved)) != (expected := _layout(buffers)):
        raise ValueError(
            f"path: expected this cache's {min(expected - got, default='fewer buffers')}, "
            f"got {min(got - expected, default='none')} in {path}"
        )
    counts = [allocator.pages_for(length) for _, length in users]
    if any(len(saved[name]) != sum(counts) for name in filter(_is_paged, saved)):
        raise _not_a_cache(path, "its users and pages do not match")
    if sum(counts) > allocator.pages or max(counts, default=0) > allocator.most_per_user:
        raise ValueError(
            f"path: expected at most {allocator.pages} pages, and {allocator.most_per_user} for "
            f"a user, got {sum(counts)} and {max(counts)} in {path}"
        )
    allocator.reset()  # An interrupted copy must leave no user with another's pages.
    for name, values in saved.items():
        buffers[name][: len(values)].copy_(values)
    allocator.reset(users)


def _is_paged(name: str) -> bool:
    return name.endswith("_pages")


def _layout(buffers: dict[str, Tensor]) -> set[str]:
    return {
        f"{name} of {buffer.dtype} {list(buffer.shape[_is_paged(name) :])}"
        for name, buffer in buffers.items()
    }


def _gather(pages: Tensor, numbers: Tensor) -> Tensor:
    gathered = torch.empty((len(numbers), *pages.shape[1:]), dtype=pages.dtype, device="cpu")
    step = max(_GATHERED_BYTES // pages[0].nbytes, 1)
    for target, part in zip(gathered.split(step), numbers.split(step), strict=True):
        target.copy_(pages.view(torch.uint8)[part.to(pages.device)].view(pages.dtype))
    return gathered


def _not_a_cache(path: FilePath, reason: object) -> ValueError:
    cause = str(reason).partition("\n")[0]
    return ValueError(
        f"path: expected a whole file from PagedCache.save, got {path} ({cause:.100})"
    )


def _read(path: FilePath) -> tuple[str, list[tuple[User, int]], dict[str, Tensor]]:
    with Path(path).open("rb") as file:
        try:
            # `torch.load` does not look at the checksums.
            if damaged := zipfile.ZipFile(file).testzip():
                raise ValueError(f"{damaged} is damaged")
            file.seek(0)
            return _parse(torch.load(file, "cpu", weights_only=True, mmap=False))
        except MemoryError:
            raise
        except Exception as error:  # A foreign file can fail in any way.
            raise _not_a_cache(path, error) from error


def _parse(content: Any) -> tuple[str, list[tuple[User, int]], dict[str, Tensor]]:
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError("it holds something else")
    if content["version"] != _VERSION:
        raise ValueError(f"it has version {content['version']}, and this release reads {_VERSION}")
    users = [(user, length) for user, length in json.loads(content["users"])]
    are_users = all(type(u) in (int, str) and type(n) is int and n > 0 for u, n in users)
    are_tensors = all(type(each) is Tensor and each.dim() for each in content["buffers"].values())
    if not (are_users and are_tensors and len(dict(users)) == len(users)):
        raise ValueError("its users or pages are not valid")
    return content["model"], users, content["buffers"]
