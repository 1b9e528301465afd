"""The operators around a ranking model's layers, and Meta's whole `HSTUTransducer`."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hyperfuse import _reference, hstu, jagged
from hyperfuse._cli.bench import peers
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.paper_cases import switch_patch
from hyperfuse._cli.bench.peers import Contender, Results, meta_module
from hyperfuse._cli.samples import Sampler

ROW_OPERATORS = ("jagged.concat", "jagged.split", "hstu.encode_positions", "hstu.swish_layer_norm")
# DlrmHSTU's sizes.
_DIM, _POSITIONS, _LAST_BUCKET, _TARGETS, _LAYERS = 512, 8192, 2048, 32, 5
_CHECKED_SEQUENCES = 2


def _history_lengths(sequences: int, longest: int) -> list[int]:
    draw = random.Random(0)
    return [draw.randint(1, longest - _TARGETS) for _ in range(sequences)]


def _times(lengths: list[int], sampler: Sampler) -> Tensor:
    """They span 150 days. Past 182, Meta's PyTorch and Triton encoders disagree."""
    return torch.cat([(sampler.uniform(each).sort()[0] * 150 * 86400).long() for each in lengths])


@dataclass(frozen=True)
class RowOperator(Case):
    """A forward in bf16, with fp32 weights, on histories of up to 1024 with their targets."""

    operator: str
    sequences: int = 256

    @property
    def name(self) -> str:
        return f"{self.operator}/d{_DIM}/t{sum(self._lengths)}"

    @property
    def _lengths(self) -> list[int]:
        return [each + _TARGETS for each in _history_lengths(self.sequences, 1024)]

    @property
    def least_bytes(self) -> int:
        return 2 * sum(self._lengths) * _DIM * torch.bfloat16.itemsize

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        lengths = self._lengths
        offsets = torch.tensor([0, *accumulate(lengths)], device=sampler.device)
        counts = offsets.new_full([len(lengths)], _TARGETS)
        history = offsets - jagged.lengths_to_offsets(counts)
        x = sampler.normal(sum(lengths), _DIM, dtype=torch.bfloat16)
        tables = sampler.normal(_POSITIONS, _DIM), sampler.normal(_LAST_BUCKET + 1, _DIM)
        return x, offsets, history, counts, _times(lengths, sampler), *tables

    def exact(self, *inputs: Tensor) -> Any:
        return self._run(_reference, _reference, *inputs)

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        return {
            "hyperfuse": lambda: Contender(partial(self._run, jagged, hstu)),
            "copy": partial(peers.copy_into_new, self.least_bytes),
        }

    def _run(self, of_rows: ModuleType, of_hstu: ModuleType, *inputs: Tensor) -> Any:
        x, offsets, history, counts, times, positions, buckets = inputs
        totals = [len(x) - _TARGETS * self.sequences, _TARGETS * self.sequences]
        if self.operator == "jagged.concat":
            return of_rows.concat(x.split_with_sizes(totals), [history, _TARGETS])[0]
        if self.operator == "jagged.split":
            return of_rows.split(x, [history, _TARGETS], totals)
        if self.operator == "hstu.swish_layer_norm":
            return of_hstu.swish_layer_norm(x, positions[0], positions[1])
        return of_hstu.encode_positions(
            x,
            offsets,
            positions,
            alpha=_DIM**0.5,
            num_targets=counts,
            time_weights=buckets,
            timestamps=times,
        )


@dataclass(frozen=True)
class Transducer(Case):
    """Training under bf16 autocast, or inference in bf16, on 64 sequences of up to 2000.

    The inputs are the lengths, the items' embeddings and times, the actions, and the contexts.
    """

    heads: int
    trains: bool

    is_whole_model = True
    rotates_inputs = False
    round_seconds = 0.2

    @property
    def name(self) -> str:
        way = "training" if self.trains else "inference"
        return f"generative_recommenders.patch/transducer/h{self.heads}/{way}"

    @property
    def is_captured(self) -> bool:
        return False

    @property
    def _histories(self) -> list[int]:
        return _history_lengths(64, 2000)

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        lengths = [each + _TARGETS for each in self._histories]
        return (
            torch.tensor(lengths, device=sampler.device),
            sampler.normal(sum(lengths), _DIM, dtype=torch.bfloat16),
            _times(lengths, sampler),
            (sampler.uniform(sum(self._histories)) * 16).long(),
            sampler.normal(len(lengths), _DIM, dtype=torch.bfloat16),
        )

    def exact(self, *inputs: Tensor) -> Results:
        switch_patch(False)
        model = self._model(inputs[0].device, "PYTORCH").double().eval()
        model.set_training_dtype(torch.float64)
        with torch.no_grad():
            return _candidates(model, self._histories[:_CHECKED_SEQUENCES], *inputs)

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        return {
            "hyperfuse": partial(self._contender, True),
            "meta": partial(self._contender, False),
        }

    def _contender(self, is_patched: bool) -> Contender:
        on, histories = cache(partial(self._model, kernel="TRITON")), self._histories
        if not is_patched:
            peers.without_meta_tma()

        def forward(model: Any, *inputs: Tensor) -> Tensor:
            switch_patch(is_patched)
            with torch.autocast(inputs[0].device.type, torch.bfloat16, self.trains):
                return _candidates(model, histories, *inputs)

        def run(lengths: Tensor, x: Tensor, *others: Tensor) -> Tensor:
            model = on(x.device)
            with torch.set_grad_enabled(self.trains):
                out = forward(model, lengths, x.detach().requires_grad_(self.trains), *others)
            if self.trains:
                model.zero_grad()
                out.backward(out.detach())
            return out.detach()

        def check(*inputs: Tensor) -> Tensor:
            model = on(inputs[0].device)
            with torch.no_grad():
                out = forward(model.eval(), *inputs)
            model.train(self.trains)
            return out[: _CHECKED_SEQUENCES * _TARGETS]

        return Contender(run, check=check)

    def _model(self, device: torch.device, kernel: str) -> Any:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model = build_transducer(_DIM, self.heads, _LAYERS, is_inference=not self.trains)
        model.set_hammer_kernel(meta_module("common").HammerKernel[kernel])
        model.set_training_dtype(torch.bfloat16)
        return model.to(device, torch.float32 if self.trains else torch.bfloat16).train(self.trains)


def build_transducer(dim: int, heads: int, layers: int, is_inference: bool, **changes: Any) -> Any:
    """Returns one with DlrmHSTU's parts, one context and four kinds of action."""
    stu, size, mode = meta_module("modules.stu"), dim // heads, {"is_inference": is_inference}
    config = stu.STULayerConfig(dim, heads, size, size, output_dropout_ratio=0.1)
    arguments = {
        "stu_module": stu.STUStack([stu.STULayer(config, **mode) for _ in range(layers)], **mode),
        "input_preprocessor": meta_module("modules.preprocessors").ContextualPreprocessor(
            dim, dim // 2, dim, {"user": 1}, {}, 8, "actions", [1, 2, 4, 8], **mode
        ),
        "output_postprocessor": meta_module(
            "modules.postprocessors"
        ).TimestampLayerNormPostprocessor(dim, [(3600, 24), (86400, 7)], **mode),
        "input_dropout_ratio": 0.2,
        "positional_encoder": meta_module("modules.positional_encoder").HSTUPositionalEncoder(
            _POSITIONS, _LAST_BUCKET, dim, 1, **mode
        ),
    }
    return meta_module("modules.hstu_transducer").HSTUTransducer(**arguments | mode | changes)


def _candidates(model: Any, histories: list[int], *inputs: Tensor) -> Tensor:
    """Runs the first sequences, which have these histories."""
    lengths, x, times, actions, contexts = inputs
    count, items = len(histories), sum(histories)
    rows = items + count * _TARGETS
    payloads = {
        "actions": actions[:items],
        "user": contexts[:count],
        "user_offsets": torch.arange(count + 1, device=x.device),
    }
    targets = lengths.new_full([count], _TARGETS)
    sizes = max(histories), _TARGETS, items, count * _TARGETS
    result: Tensor = model(*sizes, lengths[:count], x[:rows], times[:rows], targets, payloads)[0]
    return result
