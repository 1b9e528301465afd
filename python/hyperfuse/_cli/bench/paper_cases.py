"""A training step of the HSTU paper's models, in Meta's code with and without our patch."""

import contextlib
import io
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.peers import Contender, Results
from hyperfuse._cli.bench.retrieval_cases import TEMPERATURE
from hyperfuse._cli.samples import Sampler
from hyperfuse.integrations.generative_recommenders import _patch
from hyperfuse.integrations.generative_recommenders._host import research

_DROPOUT = 0.2
OUTPUT_LENGTH = 11  # The host pads every history by this.
_CHECKED_USERS = 3


@dataclass(frozen=True)
class PaperModel(Case):
    """The inputs are the lengths, and the padded ids and times, which hold the next item too."""

    shape: str
    dim: int
    layers: int
    heads: int
    longest: int
    mean_length: int
    users: int
    negatives: int
    items: int

    allows_tf32 = True
    is_whole_model = True
    rotates_inputs = False
    round_seconds = 0.2  # A few steps would not show the pace of a host that stays on one model.

    @property
    def name(self) -> str:
        return f"generative_recommenders.patch/{self.shape}"

    @property
    def is_captured(self) -> bool:
        return False

    @property
    def lengths(self) -> list[int]:
        draw = random.Random(0)
        drawn = (
            self.mean_length * math.exp(0.9 * draw.gauss(0, 1) - 0.4) for _ in range(self.users)
        )
        return [min(max(round(length), 5), self.longest) for length in drawn]

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        shape = self.users, self.longest + OUTPUT_LENGTH
        lengths = torch.tensor(self.lengths, device=sampler.device)
        is_used = torch.arange(shape[1], device=sampler.device) <= lengths[:, None]
        ids = (sampler.uniform(*shape) * self.items).long().clamp(max=self.items - 1) + 1
        return lengths, ids * is_used, sampler.timestamps(*shape) * is_used

    def exact(self, *inputs: Tensor) -> Results:
        return Training(self, inputs[0].device, is_patched=False, dtype=torch.float64).check(
            *inputs
        )

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def contender(is_patched: bool) -> Contender:
            on = lru_cache(partial(Training, self, is_patched=is_patched))
            return Contender(
                lambda *inputs: on(inputs[0].device).step(*inputs),
                check=lambda *inputs: on(inputs[0].device).check(*inputs),
            )

        return {"hyperfuse": partial(contender, True), "unpatched": partial(contender, False)}


# The paper's large configurations, with the sizes in the order of the class's fields.
ML_1M = PaperModel("ml1m", 50, 8, 2, 200, 165, 128, 128, 3952)
PAPER_MODELS = (
    ML_1M,
    PaperModel("ml20m", 256, 16, 8, 200, 144, 128, 128, 131_262),
    PaperModel("books", 64, 16, 8, 50, 14, 128, 512, 695_762),
    PaperModel("ml3b", 256, 16, 8, 500, 700, 96, 128, 855_776),
)


@lru_cache(1)
def switch_patch(is_patched: bool) -> None:
    """Without FBGEMM, the unpatched code gets our jagged operators too."""
    _patch.unpatch()
    (_patch.patch if is_patched else _patch.provide_fbgemm)()


class Training:
    """The objects that the host's `train_fn` builds from a published configuration."""

    def __init__(
        self,
        case: PaperModel,
        device: torch.device,
        is_patched: bool,
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
    ) -> None:
        self._is_patched = is_patched
        with _seeded(device, seed), device, contextlib.redirect_stdout(io.StringIO()):
            self.model = build_model(case).to(dtype)
            self.sampler = research(
                "modeling.sequential.autoregressive_losses"
            ).LocalNegativesSampler(
                case.items,
                self.model._embedding_module._item_emb,
                [*range(1, case.items + 1)],
                True,
                1e-6,
            )
        self.table: Tensor = self.sampler._item_emb.weight
        kind = research("modeling.sequential.losses.sampled_softmax").SampledSoftmaxLoss
        self.loss = kind(case.negatives, TEMPERATURE, self.model)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), 1e-3, (0.9, 0.98), weight_decay=0
        )

    def step(self, *batch: Tensor) -> Tensor:
        switch_patch(self._is_patched)
        loss = loss_of(self.model, self.loss, self.sampler, *batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def check(self, *batch: Tensor) -> Results:
        """Returns the loss and the table's gradient for a few users, without dropout."""
        switch_patch(self._is_patched)
        with _seeded(batch[0].device):
            few = (each[:_CHECKED_USERS] for each in batch)
            loss = loss_of(self.model.eval(), self.loss, self.sampler, *few)
        self.model.train()
        return loss.detach(), *torch.autograd.grad(loss, self.table)


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int = 0) -> Any:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def build_model(case: PaperModel, **changes: Any) -> Any:
    def part(module: str) -> Any:
        return research(f"modeling.sequential.{module}")

    inputs = part(
        "input_features_preprocessors"
    ).LearnablePositionalEmbeddingInputFeaturesPreprocessor
    arguments = {
        "max_sequence_len": case.longest,
        "max_output_len": OUTPUT_LENGTH,
        "embedding_dim": case.dim,
        "num_blocks": case.layers,
        "num_heads": case.heads,
        "linear_dim": case.dim // case.heads,
        "attention_dim": case.dim // case.heads,
        "normalization": "rel_bias",
        "linear_config": "uvqk",
        "linear_activation": "silu",
        "linear_dropout_rate": _DROPOUT,
        "attn_dropout_rate": 0.0,
        "embedding_module": part("embedding_modules").LocalEmbeddingModule(case.items, case.dim),
        "similarity_module": research(
            "rails.similarities.dot_product_similarity_fn"
        ).DotProductSimilarity(),
        "input_features_preproc_module": inputs(case.longest + OUTPUT_LENGTH, case.dim, _DROPOUT),
        "output_postproc_module": part("output_postprocessors").L2NormEmbeddingPostprocessor(
            case.dim
        ),
        "verbose": False,
    }
    return part("hstu").HSTU(**arguments | changes)


def loss_of(
    model: Any, loss: Any, sampler: Any, lengths: Tensor, ids: Tensor, times: Tensor | None
) -> Tensor:
    embedded = model.get_item_embeddings(ids)
    encoded = model(lengths, ids, embedded, {"timestamps": times})
    weights = (ids[:, 1:] != 0).float()
    value: Tensor = loss(lengths, encoded[:, :-1], ids[:, 1:], embedded[:, 1:], weights, sampler)[0]
    return value
