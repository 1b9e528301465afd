"""A PagedCache's file."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from helpers import BF16
from hyperfuse.nn._cache import file as cache_file
from paged_helpers import FP8
from paged_service import Service, fail, new_stack


def test_a_file_opens_in_a_larger_pool_after_a_restart(device, tmp_path):
    service = Service(new_stack(device))
    service.check([2**70, "\udc80é", 3], [20, 3, 40])
    service.cache.drop(2**70)
    service.cache.save(str(tmp_path / "cache"))
    service.stack = new_stack(device)
    service.cache = service.stack.new_cache(20, 16)
    service.cache.load(tmp_path / "cache")
    assert service.cache.lengths([2**70, "\udc80é", 3]) == [0, 3, 40]
    service.check([3, "\udc80é"], [9, 9])


def rewritten(**changes):
    def change(path):
        torch.save(torch.load(path) | changes, path)

    return change


def with_a_flipped_bit(path):
    data = bytearray(path.read_bytes())
    start = data.index(torch.load(path)["buffers"]["layers.0.k_pages"].numpy().tobytes())
    data[start] ^= 1
    path.write_bytes(data)


def saved_by(stack, pages=8, page_size=16, count=5, **options):
    def change(path):
        service = Service(stack)
        service.cache = stack.new_cache(pages, page_size, **options)
        with torch.autocast("cpu", BF16, enabled="dtype" in options):
            service.request([1], [count])
        service.cache.save(path)

    return change


BAD_FILES = {
    "empty": (lambda path: path.write_bytes(b""), "a whole file"),
    "cut off": (lambda path: path.write_bytes(path.read_bytes()[:-30]), "a whole file"),
    "damaged": (with_a_flipped_bit, "a whole file.*Bad CRC"),
    "a checkpoint": (lambda path: torch.save(new_stack().state_dict(), path), ".*something else"),
    "a pickled cache": (lambda path: torch.save(new_stack().new_cache(1), path), "a whole file"),
    "a later version": (rewritten(version=3), ".*it has version 3"),
    "other users": (rewritten(users="[[7, 20]]"), ".*checksum does not match"),
    "a user twice": (rewritten(users="[[1, 16], [1, 16]]"), ".*not valid"),
    "too few pages": (rewritten(users="[[1, 99]]"), ".*do not match"),
    "another model": (saved_by(new_stack(seed=1)), "a cache of this model"),
    "another page size": (saved_by(new_stack(), page_size=32), r"this cache's .*\[16, 2, 8\], got"),
    "another type": (saved_by(new_stack(), dtype=BF16), "this cache's .*float32.*got .*bfloat16"),
    "too large": (saved_by(new_stack(), pages=9, count=9 * 16), "at most 8 pages"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_and_changes_nothing(tmp_path, kind):
    service, path, (spoil, message) = Service(new_stack()), tmp_path / "cache", BAD_FILES[kind]
    service.check([1], [20])
    service.cache.save(path)
    service.check([2], [20])
    spoil(path)
    before = service.state()
    with pytest.raises(ValueError, match=f"^path: expected {message}"):
        service.cache.load(path)
    assert service.state() == before


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fill_the_disk(_):
        raise OSError("No space left on device")

    cache, path = new_stack().new_cache(2), tmp_path / "cache"
    cache.save(path)
    earlier = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        cache.save(path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: earlier}


def test_a_new_file_is_private_and_a_replaced_one_keeps_its_mode(tmp_path):
    cache, path = new_stack().new_cache(2), tmp_path / "cache"
    cache.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o440)
    cache.save(path)
    assert path.stat().st_mode & 0o777 == 0o440


@pytest.mark.parametrize("reads", range(7))
def test_an_interrupted_load_leaves_the_cache_as_it_was(device, tmp_path, monkeypatch, reads):
    service, read, done = Service(new_stack(device), dtype=FP8), cache_file._read, []
    service.request(["saved"], [70])
    service.cache.save(tmp_path / "cache")
    service.cache.drop("saved")
    service.request([1, 2], [20, 40])
    before = service.state()

    def interrupted(*arguments):
        read(*arguments)
        done.append(True)
        if len(done) == reads + 1:
            fail()

    monkeypatch.setattr(cache_file, "_read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        service.cache.load(tmp_path / "cache")
    assert service.state() == before
    assert service.cache.lengths(["saved", 1, 2]) == [0, 20, 40]
    service.request([1], [1])


def test_a_lack_of_memory_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    cache = new_stack().new_cache(2)
    cache.save(tmp_path / "cache")
    monkeypatch.setattr(cache_file.Reader, "read_content", lambda _: torch.empty(2**60, dtype=FP8))
    with pytest.raises(torch.OutOfMemoryError):
        cache.load(tmp_path / "cache")


def test_a_killed_save_leaves_nothing_after_the_next(tmp_path):
    cache, path = new_stack().new_cache(2), tmp_path / "cache"
    for _ in range(3):
        if (child := os.fork()) == 0:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            try:
                cache.save(path)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert len([*tmp_path.iterdir()]) == 1
    cache.save(path)
    assert [*tmp_path.iterdir()] == [path]


SAVES_AND_LOADS = """
import re, sys, torch
from pathlib import Path
from hyperfuse.nn import HSTULayer, HSTUStack

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

stack = HSTUStack([HSTULayer(8, 2, 256, 256, time_bias=False)]).eval().requires_grad_(False)
cache = stack.new_cache(3000, 16)
for user in range(300):
    with cache.extend([user], [160]) as (table, lengths):
        paging = {"cache": cache, "page_table": table, "cached_lengths": lengths}
        stack(torch.randn(160, 8), torch.tensor([0, 160]), **paging)
before = peak()
cache.save(sys.argv[1])
cache.load(sys.argv[1])
print((peak() - before) / Path(sys.argv[1]).stat().st_size)
"""


@pytest.mark.large
def test_saving_and_loading_take_no_second_copy(tmp_path):
    line = [sys.executable, "-c", SAVES_AND_LOADS, tmp_path / "cache"]
    assert float(subprocess.run(line, capture_output=True, check=True).stdout) < 0.1
