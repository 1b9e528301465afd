"""A call of `hstu.attention` with `q_offsets`, as one of `paged_attention`."""

import torch

from attention_helpers import row_groups, with_relative_bias
from helpers import assert_within, widened
from hyperfuse import _reference, hstu

FP8 = torch.float8_e4m3fn
PAGES = ("k_pages", "v_pages", "timestamp_pages")


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


class PagedCall:
    """The pages come in random order. Unused rows hold NaN, and unused entries -1."""

    def __init__(self, call, page_size=32, fp8=False, scales=True):
        whole = dict(call.arguments)
        self.whole, self.arguments = whole, dict(whole)
        offsets, q_offsets = self.arguments.pop("seq_offsets"), whole["q_offsets"]
        device, lengths = offsets.device, offsets.diff()
        cached = lengths - q_offsets.diff()
        stored = (lengths - whole.get("num_targets", 0)).maximum(cached)
        counts = -(-stored // page_size)
        pool = int(counts.sum()) + 2
        is_used = torch.arange(int(counts.max()) + 1, device=device) < counts[:, None]
        order = torch.randperm(pool, generator=torch.Generator().manual_seed(pool)).to(device)
        table = torch.full_like(is_used, -1, dtype=torch.int64).masked_scatter(is_used, order)
        sequence = torch.repeat_interleave(lengths)
        position = torch.arange(len(sequence), device=device) - offsets[sequence]
        is_cached, is_stored = position < cached[sequence], position < stored[sequence]

        def pages_of(rows, which):
            pages = torch.full(
                (pool, page_size, *rows.shape[1:]),
                torch.nan if rows.is_floating_point() else -(2**63),
                dtype=rows.dtype,
                device=device,
            )
            at = position[which]
            pages[table[sequence[which], at // page_size], at % page_size] = rows[which]
            return pages

        self.appended = {}  # The pages as they must be afterwards.
        for name in ("k", "v", "timestamps")[: 2 + ("time_weights" in whole)]:
            rows = whole[name]
            self.arguments[name] = rows[~is_cached]
            key, dtype = f"{name.removesuffix('s')}_pages", rows.dtype
            if name == "timestamps":
                rows, dtype = rows.floor().long(), torch.int64
            elif fp8:
                scale = torch.linspace(0.005, 0.7, rows.shape[1], device=device) if scales else 1.0
                self.arguments[f"{name}_scale"] = scale if scales else None
                scale = scale[:, None] if scales else scale
                rows, dtype = (rows.float() / scale).clamp(-448, 448).to(FP8).float(), FP8
                stood_for = rows.double() * scale
                whole[name] = stood_for.where(is_cached[:, None, None], whole[name].double())
            self.arguments[key] = pages_of(rows, is_cached).to(dtype)
            self.appended[key] = pages_of(rows, is_stored).to(dtype)
        self.arguments |= {"page_table": table, "cached_lengths": cached}

    def run(self, **changes):
        return hstu.paged_attention(**with_relative_bias(self.arguments | changes))

    def pages(self):
        return tuple(as_bytes(self.arguments[name]).clone() for name in self.appended)

    def assert_accurate(self, **changes):
        before, out = self.pages(), self.run(**changes)
        dtype = self.whole["q"].dtype
        plain = self.whole | {name: self.whole[name].to(dtype) for name in "kv"}
        wide = dict(zip(self.whole, widened(self.whole.values()), strict=True))
        ways = (_reference.attention(**with_relative_bias(each)) for each in (plain, wide))
        assert_within(2, "out", out, *ways, row_groups(self.whole["q_offsets"], len(out)))
        wanted = map(as_bytes, self.appended.values()) if changes.get("append", True) else before
        for name, pages, expected in zip(PAGES, self.pages(), wanted, strict=False):
            assert torch.equal(pages, expected), name
