"""The sampled-softmax loss and the search for the best items."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from hyperfuse import _reference, retrieval
from hyperfuse._cli.bench import peers
from hyperfuse._cli.bench.case import Case
from hyperfuse._cli.bench.peers import Contender, Results, with_gradients
from hyperfuse._cli.samples import Sampler

TEMPERATURE = 0.05
_SETTINGS = {"temperature": TEMPERATURE, "normalize": True}


def _rows_below(sampler: Sampler, items: int, *shape: int, power: int = 1) -> Tensor:
    return (sampler.uniform(*shape) ** power * items).long().clamp_(max=items - 1)


@dataclass(frozen=True)
class Loss(Case):
    """Both ways in fp32. The inputs are `query, table, targets, sampled` and a gradient."""

    shape: str
    rows: int
    items: int
    dim: int
    negatives: int
    is_shared: bool = False
    is_skewed: bool = False  # A thousandth of the items then gets 42% of the draws.

    allows_tf32 = True
    is_whole_model = True
    rotates_inputs = False

    @property
    def name(self) -> str:
        options = "+shared" * self.is_shared + "+skewed" * self.is_skewed
        return f"retrieval.sampled_softmax_loss+backward{options}/{self.shape}"

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        shape = (self.negatives,) if self.is_shared else (self.rows, self.negatives)
        return (
            normalize(sampler.normal(self.rows, self.dim)),
            sampler.normal(self.items, self.dim),
            _rows_below(sampler, self.items, self.rows),
            _rows_below(sampler, self.items, *shape, power=8 if self.is_skewed else 1),
            torch.ones((), device=sampler.device),
        )

    def exact(self, *inputs: Tensor) -> Results:
        """Computes a part of the rows at a time, since the gathered negatives are large."""
        query, table, targets, sampled, grad = inputs
        formula = partial(_reference.sampled_softmax_loss, reduction="sum", **_SETTINGS)  # type: ignore[arg-type]
        of_query, of_table = [], torch.zeros_like(table)
        for rows in torch.arange(self.rows).split(2**28 // (self.negatives * self.dim) + 1):
            own = sampled if self.is_shared else sampled[rows]
            found = with_gradients(formula, 4)(
                query[rows], table, targets[rows], own, grad / self.rows
            )
            of_query.append(found[0])
            of_table += found[1]
        return torch.cat(of_query), of_table

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def both_ways(loss: Callable[..., Results]) -> Contender:
            return Contender(with_gradients(loss, 4))

        eager, ours = (
            partial(each.sampled_softmax_loss, **_SETTINGS) for each in (_reference, retrieval)
        )
        return {
            "hyperfuse": partial(both_ways, ours),
            "eager": partial(both_ways, eager),
            "compile": lambda: both_ways(
                peers.compiled(eager if self.is_shared else _fusable_loss)
            ),
        }


def _fusable_loss(query: Tensor, table: Tensor, targets: Tensor, sampled: Tensor) -> Tensor:
    """Has no matrix product, so the compiler can fuse the gather, the norm and the scores."""
    items = normalize(embedding(torch.cat([targets[:, None], sampled], 1), table), dim=2, eps=1e-6)
    scores = (items * query[:, None]).sum(2) / TEMPERATURE
    wrong = scores[:, 1:].masked_fill(sampled == targets[:, None], -torch.inf)
    return -torch.cat([scores[:, :1], wrong], 1).log_softmax(1)[:, 0].mean()


@dataclass(frozen=True)
class TopK(Case):
    """The inputs are `query, table` and each user's seen items. The scores are checked."""

    users: int
    items: int
    dim: int
    k: int
    dtype: torch.dtype = torch.bfloat16

    _SEEN = 50

    @property
    def name(self) -> str:
        options = "+fp32" * (self.dtype == torch.float32)
        return f"retrieval.top_k{options}/t{self.users}/v{self.items}/d{self.dim}/k{self.k}"

    @property
    def least_bytes(self) -> int | None:
        return self.items * self.dim * self.dtype.itemsize if self.users < 256 else None

    @property
    def flops(self) -> int | None:
        return None if self.least_bytes else 2 * self.users * self.items * self.dim

    def inputs(self, sampler: Sampler) -> tuple[Tensor, ...]:
        rows = (
            sampler.normal(count, self.dim, dtype=self.dtype) for count in (self.users, self.items)
        )
        return *rows, _rows_below(sampler, self.items, self.users, self._SEEN)

    def exact(self, *inputs: Tensor) -> Results:
        query, table, seen = inputs
        parts = zip(query.split(32), seen.split(32), strict=True)
        return torch.cat([self._by_product(users, table, own) for users, own in parts])

    def contenders(self) -> dict[str, Callable[[], Contender]]:
        def ours(query: Tensor, table: Tensor, seen: Tensor) -> Tensor:
            return retrieval.top_k(query, table, self.k, exclude=seen)[0]

        found = {
            "hyperfuse": partial(Contender, ours),
            "eager": partial(Contender, self._by_product),
        }
        return {**found, **({"faiss": self._faiss} if self.dtype == torch.float32 else {})}

    def _by_product(self, query: Tensor, table: Tensor, seen: Tensor) -> Tensor:
        return (query @ table.T).scatter_(1, seen, -torch.inf).topk(self.k)[0]

    def _faiss(self) -> Contender:
        """Its exact index, which is not asked to leave anything out."""
        faiss = import_module("faiss")
        faiss.omp_set_num_threads(torch.get_num_threads())
        index = faiss.IndexFlatIP(self.dim)

        def prepare(query: Tensor, table: Tensor, _seen: Tensor) -> tuple[Tensor]:
            index.add(table.numpy())
            return (query,)

        def search(query: Tensor) -> Tensor:
            return torch.from_numpy(index.search(query.numpy(), self.k)[0])

        return Contender(
            search, prepare, lambda query, table, seen: self.exact(query, table, seen[:, :0])
        )
