"""The demo's recommender, trained on hyperfuse and on plain PyTorch from the same weights."""

import copy
import math
import statistics
import time
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperfuse import _reference, jagged, retrieval
from hyperfuse._cli.bench.layer_cases import unfused
from hyperfuse.nn import HSTULayer, HSTUStack

_ITEMS, _DIM, _HEADS, _LAYERS, _LONGEST, _NEGATIVES = 2000, 64, 2, 2, 200, 128
_STEPS = 12
# Rounding differs between the two, and training magnifies that.
_TOLERANCE = 1e-2


class _Batch(NamedTuple):
    items: Tensor
    offsets: Tensor
    times: Tensor
    next_items: Tensor
    negatives: Tensor


class _Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(_ITEMS, _DIM)
        size = _DIM // _HEADS
        self.stack = HSTUStack(
            HSTULayer(_DIM, _HEADS, size, size, max_seq_len=_LONGEST) for _ in range(_LAYERS)
        )

    def forward(self, batch: _Batch, is_plain: bool) -> Tensor:
        inputs = self.items(batch.items), batch.offsets, batch.times
        if is_plain:
            padded: Any = SimpleNamespace(attention=_padded_attention)
            queries = unfused(padded, self.stack, *inputs, None)
        else:
            queries = self.stack(*inputs)
        loss = (_reference if is_plain else retrieval).sampled_softmax_loss
        value: Tensor = loss(
            queries, self.items.weight, batch.next_items, batch.negatives, normalize=True
        )
        return value


def _padded_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *, relative_bias: Any, alpha: float, **_: Any
) -> Tensor:
    return _reference.padded_attention(
        q, k, v, offsets, _LONGEST, alpha=alpha, relative_bias=relative_bias
    )


def _new_batch(users: int, device: torch.device) -> _Batch:
    """Each item is followed by the next, which gives the model something to learn."""
    offsets = jagged.lengths_to_offsets(torch.randint(1, _LONGEST + 1, [users]))
    total = int(offsets[-1])
    items = (torch.arange(total + 1) + torch.randint(_ITEMS, [])) % _ITEMS
    times = torch.randint(3600, [total]).cumsum(0)
    negatives = torch.randint(_ITEMS, [total, _NEGATIVES])
    return _Batch(*(each.to(device) for each in (items[:-1], offsets, times, items[1:], negatives)))


def _train(model: nn.Module, batches: list[_Batch], is_plain: bool) -> tuple[list[float], float]:
    """Returns each step's loss, and a step's median seconds."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, fused=True)
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = model(batch, is_plain)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This waits for the GPU.
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def train_both(device: torch.device) -> bool:
    """Returns whether the two learned, and learned alike."""
    users = 512 if device.type == "cuda" else 32
    print(f"\nTraining a recommender in fp32: {_LAYERS} HSTU layers with the time bias, and the")
    print(f"sampled-softmax loss, on {users} histories of up to {_LONGEST} items a step.\n")
    torch.manual_seed(0)
    model, batches = _Recommender().to(device), [_new_batch(users, device) for _ in range(_STEPS)]
    ours, our_seconds = _train(copy.deepcopy(model), batches, is_plain=False)
    plain, plain_seconds = _train(model, batches, is_plain=True)
    print(f"{'':<20}{'hyperfuse':>14}{'PyTorch':>14}{'speed-up':>10}")
    for step in (1, *range(4, _STEPS + 1, 4)):
        print(f"{f'loss in step {step}':<20}{ours[step - 1]:>14.4f}{plain[step - 1]:>14.4f}")
    print(
        f"{'time of a step':<20}{our_seconds * 1e3:>11.1f} ms{plain_seconds * 1e3:>11.1f} ms"
        f"{plain_seconds / our_seconds:>9.2f}x"
    )
    agree = all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(ours, plain, strict=True))
    if not (is_right := agree and ours[-1] < ours[0]):
        print("FAILED: the losses should agree and fall.")
    return is_right
