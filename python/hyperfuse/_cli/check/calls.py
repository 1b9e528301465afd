"""A call of each operator, with sizes that reach its main kernels and end inside a tile."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperfuse import _reference, hstu, jagged, mhc, retrieval
from hyperfuse._cli.bench.layer_cases import unfused
from hyperfuse._cli.samples import Sampler
from hyperfuse.nn import HSTULayer, HSTUStack

_LONG, _SHORT = (517, 0, 130, 1), (37, 16, 3)
_HEADS, _LONGEST, _PAGE_SIZE = 2, 520, 16


class Call(NamedTuple):
    """`ours` and `formula` both take `inputs`. The formula also takes them in float64."""

    name: str
    ours: Callable[..., Any]
    formula: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    has_gradients: bool = True


def all_calls(sampler: Sampler, dtype: torch.dtype) -> Iterator[Call]:
    for family in (_mhc, _attention, _around_attention, _jagged, _retrieval, _stacks):
        yield from family(sampler, dtype)


def _call(name: str, *inputs: Tensor, has_gradients: bool = True, **settings: Any) -> Call:
    """`name` is a public function's, and then maybe a note."""
    family, function = name.split()[0].split(".")
    modules = {"mhc": mhc, "hstu": hstu, "jagged": jagged, "retrieval": retrieval}
    ours, formula = (
        partial(getattr(module, function), **settings) for module in (modules[family], _reference)
    )
    return Call(name, ours, formula, inputs, has_gradients)


def _either(name: str, function: Callable[..., Any], module: Any, *inputs: Tensor) -> Call:
    """`function` takes our module or the formulas', and then the inputs."""
    return Call(name, partial(function, module), partial(function, _reference), inputs)


def _offsets(lengths: tuple[int, ...], sampler: Sampler) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], device=sampler.device)


def _mhc(sampler: Sampler, dtype: torch.dtype) -> Iterator[Call]:
    for name in mhc.__all__:
        yield _call(f"mhc.{name}", *sampler.mhc_inputs(name, 67, 4, 328, dtype))
    yield _call("mhc.post_pre with 8 streams", *sampler.mhc_inputs("post_pre", 67, 8, 136, dtype))
    if sampler.device.type == "cuda":

        def with_norm(module: Any, *inputs: Tensor) -> Any:
            return module.post_pre(*inputs[:-1], out_norm_weight=inputs[-1])

        inputs = sampler.mhc_inputs("post_pre", 8191, 4, 1024, dtype)
        yield _call("mhc.post_pre with many tokens", *inputs)
        weight = sampler.normal(1024, dtype=dtype)
        yield _either("mhc.post_pre with the norm", with_norm, mhc, *inputs, weight)


def _attention(sampler: Sampler, dtype: torch.dtype) -> Iterator[Call]:
    def inputs(lengths: tuple[int, ...], size: int) -> tuple[Tensor, ...]:
        return sampler.attention_inputs(lengths, _HEADS, size, size, dtype)

    def relative(module: Any, *tensors: Tensor) -> Any:
        *rows, by_time, times, by_position = tensors
        bias = hstu.RelativeBias(by_time, times, position_weights=by_position)
        return module.attention(*rows, _LONGEST, alpha=0.125, relative_bias=bias)

    def dense(module: Any, *tensors: Tensor) -> Any:
        return module.attention(*tensors[:-1], _LONGEST, alpha=0.125, bias=tensors[-1])

    for size in (32, 64, 128, 256):
        for kind, lengths in (("long", _LONG), ("short", _SHORT)):
            name = f"hstu.attention of size {size}, {kind}"
            yield _call(name, *inputs(lengths, size), max_seq_len=_LONGEST, alpha=size**-0.5)
    masks: dict[str, Any] = {
        "max_attn_len": 99,
        "num_targets": _offsets(_LONG, sampler).diff() // 5,
    }
    yield _call("hstu.attention with masks", *inputs(_LONG, 64), max_seq_len=_LONGEST, **masks)
    weights = sampler.normal(129), sampler.timestamps(sum(_LONG)), sampler.normal(399)
    yield _either(
        "hstu.attention with a relative bias", relative, hstu, *inputs(_LONG, 64), *weights
    )
    bias = sampler.normal(1, _HEADS, _LONGEST, _LONGEST, dtype=dtype)
    yield _either("hstu.attention with a dense bias", dense, hstu, *inputs(_LONG, 64), bias)
    yield Call("hstu.paged_attention", _from_pages, _last_rows, inputs((_LONGEST,), 64), False)


def _last_rows(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    cached = _LONGEST // _PAGE_SIZE * _PAGE_SIZE
    return _reference.attention(q, k, v, offsets, _LONGEST, alpha=0.125)[cached:]


def _from_pages(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    """The whole pages of one sequence are cached, in reverse order, and its other rows are new."""
    cached = _LONGEST // _PAGE_SIZE * _PAGE_SIZE
    pages = [rows[:cached].unflatten(0, (-1, _PAGE_SIZE)).flip(0) for rows in (k, v)]
    table = torch.arange(len(pages[0]), device=q.device).flip(0)[None]
    return hstu.paged_attention(
        q[cached:],
        k[cached:],
        v[cached:],
        (offsets - cached).clamp(min=0),
        pages[0],
        pages[1],
        table,
        offsets.new_tensor([cached]),
        _LONGEST,
        alpha=0.125,
        append=False,
    )


def _around_attention(sampler: Sampler, dtype: torch.dtype) -> Iterator[Call]:
    x, other = sampler.normal(2, sum(_LONG), 520, dtype=dtype)
    weights = sampler.normal(2, 520).unbind()
    yield _call("hstu.layer_norm", x, *weights)
    yield _call("hstu.add_layer_norm", x, other, *weights)
    yield _call("hstu.swish_layer_norm", x, *weights)
    yield _call("hstu.silu", x)
    seed = torch.tensor([7], device=sampler.device)
    by_heads = x.unflatten(1, (5, -1))
    yield _call("hstu.gated_norm", by_heads, other, *weights, concat=True, dropout=0.25, seed=seed)
    yield _call("hstu.bias_gradient", x, has_gradients=False)
    table = sampler.normal(300, 520)
    yield _call("hstu.encode_positions", x, _offsets(_LONG, sampler), table, alpha=2.0)
    times = sampler.timestamps(3, 77)
    yield _call("hstu.time_bias", sampler.normal(129, 3, dtype=dtype), times)
    yield _call("hstu.time_buckets", times, has_gradients=False)


def _jagged(sampler: Sampler, dtype: torch.dtype) -> Iterator[Call]:
    def concat(module: Any, *parts: Tensor) -> Any:
        return module.concat(parts, [offsets, 3])

    def split(module: Any, values: Tensor) -> Any:
        return module.split(values, [offsets, 3], [len(rows), len(few)])

    offsets = _offsets(_LONG, sampler)
    rows, few = (sampler.normal(count, 24, dtype=dtype) for count in (sum(_LONG), 3 * len(_LONG)))
    yield _call("jagged.lengths_to_offsets", offsets.diff(), has_gradients=False)
    yield _call("jagged.to_padded", rows, offsets, max_len=200)
    padded = sampler.normal(len(_LONG), 200, 24, dtype=dtype)
    yield _call("jagged.from_padded", padded, offsets, total=len(rows))
    yield _either("jagged.concat", concat, jagged, rows, few)
    yield _either("jagged.split", split, jagged, torch.cat([rows, few]))


def _retrieval(sampler: Sampler, dtype: torch.dtype) -> Iterator[Call]:
    query, table = (sampler.normal(rows, 72, dtype=dtype) for rows in (131, 5003))
    targets, sampled = ((sampler.uniform(*shape) * 5000).long() for shape in ([131], [131, 40]))
    for kind, negatives in (("own", sampled), ("shared", sampled.flatten()[:300])):
        name = f"retrieval.sampled_softmax_loss with {kind} negatives"
        yield _call(name, query, table, targets, negatives, temperature=0.1, normalize=True)
    # Scores of small integers are exact, so they have one order in every type.
    query, table = (rows.mul(0.6).round() for rows in (query, table))
    yield _call("retrieval.top_k", query, table, k=50, has_gradients=False)
    yield _call("retrieval.rank", query, table, targets, has_gradients=False)


def _stacks(sampler: Sampler, dtype: torch.dtype) -> Iterator[Call]:
    def formula(stack: HSTUStack, x: Tensor, offsets: Tensor, times: Tensor) -> Tensor:
        return unfused(_reference, stack.to(x.dtype), x, offsets, times, offsets[1:] * 0)

    def new_stack(new_layer: Callable[..., HSTULayer], dim: int) -> HSTUStack:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            layers = [new_layer(dim, 4, dim // 4, dim // 4, max_seq_len=_LONGEST) for _ in range(2)]
        return HSTUStack(layers).to(sampler.device, dtype).eval()

    # Only a large batch gets Hopper's matrix products.
    many = (_LONGEST,) * (127 if sampler.device.type == "cuda" else 1)
    for name, new_layer, dim, lengths in (
        ("nn.HSTUStack of STU layers", HSTULayer.stu, 64, _LONG),
        ("nn.HSTUStack of the paper's layers", HSTULayer, 256, many),
    ):
        x = sampler.normal(sum(lengths), dim, dtype=dtype)
        inputs = x, _offsets(lengths, sampler), sampler.timestamps(len(x))
        stacks = new_stack(new_layer, dim), new_stack(new_layer, dim)
        yield Call(name, stacks[0], partial(formula, stacks[1]), inputs)
