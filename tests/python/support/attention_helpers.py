from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from helpers import (
    BF16,
    FP16,
    FP32,
    Tf32Products,
    assert_same_bits,
    assert_within,
    gradients,
    widened,
)
from hyperfuse import _reference, hstu
from hyperfuse._cli.samples import Sampler

each_head_size = pytest.mark.parametrize("size", [32, 64, 128, 256])
causal_or_not = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])


TRAINED = ("q", "k", "v", "bias", "time_weights", "position_weights")


def _with_some_swapped(sampler, times):
    rows = torch.arange(len(times), device=times.device)
    return times[(rows + 40 * (sampler.uniform(len(times)) < 0.01)).argsort(stable=True)]


# From sorted Unix seconds to other timestamps.
CLOCKS = {
    "sorted": lambda _, times: times,
    "int32": lambda _, times: (times // 4 - 2**31).int(),
    "milliseconds": lambda _, times: times * 1000 + times % 999,
    "nanoseconds": lambda _, times: (times // 4 + 10**9) * 10**9 + times,
    "reversed": lambda _, times: -times,
    "shuffled": lambda sampler, times: times[sampler.uniform(len(times)).argsort()],
    "nearly sorted": _with_some_swapped,
    "bursts": lambda _, times: times // 10**8 * 10**8,
    "equal": lambda _, times: times * 0,
}


def with_relative_bias(arguments):
    """Gathers the arguments that are a RelativeBias's."""
    inner = {name: arguments[name] for name in hstu.RelativeBias._fields if name in arguments}
    outer = {name: value for name, value in arguments.items() if name not in inner}
    return outer | ({"relative_bias": hstu.RelativeBias(**inner)} if inner else {})


class AttentionCall:
    """The arguments of `hstu.attention` and its RelativeBias, and a gradient for its result."""

    def __init__(self, grad_out, **arguments):
        self.grad_out = grad_out
        self.arguments = arguments
        self.trained = [name for name in TRAINED if arguments.get(name) is not None]

    def replaced(self, **arguments):
        return AttentionCall(self.grad_out, **self.arguments | arguments)

    def map(self, change):
        """With every tensor changed."""
        tensors = {name: t for name, t in self.arguments.items() if torch.is_tensor(t)}
        changed = {name: change(tensor) for name, tensor in tensors.items()}
        return AttentionCall(change(self.grad_out), **self.arguments | changed)

    def run(self, attention=hstu.attention):
        """The result, and then the gradients."""
        leaves = {name: self.arguments[name].detach().requires_grad_() for name in self.trained}
        out = attention(**with_relative_bias(self.arguments | leaves))
        return out.detach(), *torch.autograd.grad(out, list(leaves.values()), self.grad_out)

    def plain(self):
        if not (self.grad_out.dtype == FP32 and torch.backends.cuda.matmul.allow_tf32):
            return self.run(_reference.attention)
        with Tf32Products():
            return self.run(_reference.attention)

    def truth(self):
        return self.map(lambda tensor: widened([tensor])[0]).run(_reference.attention)

    def assert_accurate(self, attention=hstu.attention):
        ways = self.run(attention), self.plain(), self.truth()
        keys = self.arguments["seq_offsets"]
        queries = self.arguments.get("q_offsets", keys)
        offsets = {"out": queries, "q": queries, "k": keys, "v": keys}
        for label, *three in zip(["out", *self.trained], *ways, strict=True):
            groups = row_groups(offsets[label], len(three[0])) if label in offsets else None
            assert_within(2 if label == "out" else 3, label, *three, groups)


def row_groups(offsets, count):
    """Numbers each 16 rows of a sequence. The rows before the first count as one more sequence."""
    rows = torch.arange(count, device=offsets.device)
    starts = torch.cat([rows[:1], offsets])
    places = rows - starts[torch.searchsorted(starts, rows, right=True) - 1]
    return (places % 16 == 0).cumsum(0)


def sample_ranges(sampler, rows, count, longest):
    """Runs of 100 rows have like ranges, so that some tiles are empty and some full."""
    runs = torch.arange(rows, device=sampler.device) // 100
    starts = (sampler.uniform(rows // 100 + 1, count, low=-0.2) * longest)[runs]
    widths = (sampler.uniform(rows // 100 + 1, count, low=-0.1) * longest / count**0.5)[runs]
    bounds = torch.stack([starts, starts + widths], -1)
    return (bounds + 5 * sampler.normal(rows, count, 2)).long()


def sample_call(
    sampler, lengths, heads, sizes, dtype, *,
    queries=None, spare=None, targets=None, bias=None, mask=None,
    buckets=None, positions=None, clock="sorted", query_clock=False,
    kv_heads=None, contexts=None, ranges=None, **settings,
):  # fmt: skip
    """Seeded inputs.

    `queries` and `targets` are counts, `spare` each slot's unused rows, `bias` and `mask` their
    (sequences, heads, type), and `scale` may be "one" or "rows" for a tensor. `buckets` and
    `positions` are the relative bias's K and P, and `clock` is one of CLOCKS. `contexts` are
    counts, and `ranges` is R for random key ranges.
    """

    def integers(values):
        return torch.tensor(values, dtype=torch.int64, device=sampler.device)

    spares = spare if isinstance(spare, list) else [spare or 0] * len(lengths)
    slots = [sum(parts) for parts in zip(lengths, spares, strict=True)]
    q, k, v, offsets = sampler.attention_inputs(slots, heads, *sizes, dtype)
    longest = max([*lengths, 1])
    if kv_heads is not None:
        k, v = k[:, :kv_heads].contiguous(), v[:, :kv_heads].contiguous()
    if queries is not None:
        if sum(queries) > len(q):
            q = sampler.attention_inputs(queries, heads, *sizes, dtype)[0]
        q, settings["q_offsets"] = q[: sum(queries)], integers([0, *accumulate(queries)])
    if spare is not None:
        settings["seq_lengths"] = integers(lengths)
    if targets is not None:
        settings["num_targets"] = integers(targets)
    if contexts is not None:
        settings["num_contexts"] = integers(contexts)
    if ranges is not None:
        settings["key_ranges"] = sample_ranges(sampler, len(q), ranges, longest)
    for name, kind in (("bias", bias), ("mask", mask)):
        if kind is not None:
            values = sampler.normal(*kind[:2], longest, longest)
            settings[name] = values > 0 if kind[2] == torch.bool else values.to(kind[2])
    if settings.get("scale") in ("one", "rows"):
        settings["scale"] = sampler.uniform(*[len(q)] * (settings["scale"] == "rows")) / 16
    if buckets is not None:
        settings["time_weights"] = sampler.normal(buckets + 1)
        settings["timestamps"] = CLOCKS[clock](sampler, sampler.timestamps(len(k)))
        if query_clock:
            clock = settings["timestamps"].roll(-1).repeat(len(q) // max(len(k), 1) + 1)
            settings["query_timestamps"] = clock[len(clock) - len(q) :]
    if positions is not None:
        settings["position_weights"] = sampler.normal(2 * positions - 1)
    grad_out = sampler.normal(len(q), heads, sizes[1], dtype=dtype)
    settings |= {"seq_offsets": offsets, "max_seq_len": longest, "alpha": sizes[0] ** -0.5}
    return AttentionCall(grad_out, q=q, k=k, v=v, **settings)


def check_time_bias(weights, times, grad=None, **settings):
    bias = hstu.time_bias(weights, times, **settings)
    assert_same_bits(bias, _reference.time_bias(weights, times, **settings))
    if grad is None:
        grad = Sampler(bias.device, 1).normal(*bias.shape, dtype=bias.dtype)
    (ours,) = gradients(partial(hstu.time_bias, timestamps=times), [weights], [grad], **settings)
    formula = partial(_reference.time_bias, timestamps=times)
    (truth,) = gradients(formula, [weights.double()], [grad.double()], **settings)
    tolerance = {FP32: 1e-4, FP16: 1e-3, BF16: 2**-7}[weights.dtype]
    assert ours.dtype == weights.dtype
    assert_close(ours.double(), truth, rtol=tolerance, atol=tolerance)
