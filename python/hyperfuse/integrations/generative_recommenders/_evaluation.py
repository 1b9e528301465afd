"""The host's top-k and its metrics, by `top_k` and `rank`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from hyperfuse import retrieval
from hyperfuse._torch.library import MAX_RETRIEVAL_WIDTH, MAX_TOP_K
from hyperfuse._torch.private import is_plain, version_of
from hyperfuse.integrations._hosts import why_not_on
from hyperfuse.integrations.generative_recommenders._host import is_left_to_host, research
from hyperfuse.integrations.generative_recommenders._loss import has_kernel_for

_MOST_RANKED = 2500  # The host searches this many, and gives any other target the next place.


class _Rows(NamedTuple):
    """From ids to rows of the index."""

    version: int
    sorted_ids: Tensor
    rows: Tensor
    has_repeats: bool

    def of(self, ids: Tensor) -> Tensor:
        """Returns -1 for an id that the index lacks."""
        places = torch.searchsorted(self.sorted_ids, ids.contiguous()).clamp_(
            max=len(self.rows) - 1
        )
        return self.rows[places].masked_fill_(self.sorted_ids[places] != ids, -1)


_known_rows: Any = WeakTensorKeyDictionary()


def _rows_of(module: Any) -> _Rows:
    ids = module._item_ids
    known: _Rows | None = _known_rows.get(ids)
    if known is None or known.version != version_of(ids):
        in_order, rows = ids[0].sort()
        known = _known_rows[ids] = _Rows(
            version_of(ids), in_order, rows, bool((in_order.diff() == 0).any())
        )
    return known


def _why_not_module(module: Any) -> str:
    if not is_plain(module, research("rails.indexing.mips_top_k").MIPSBruteForceTopK):
        return "the top-k module is not the plain MIPSBruteForceTopK"
    table = module._item_embeddings_t
    if table.dim() != 2 or not table.numel() or len(table) > MAX_RETRIEVAL_WIDTH:
        return f"the index is empty, not shared or over {MAX_RETRIEVAL_WIDTH} wide"
    if reason := why_not_on(table.device):
        return reason
    if not has_kernel_for(table, table):
        return "there is no kernel for these types"
    return "the index has an id twice" if _rows_of(module).has_repeats else ""


def top_k_outputs(
    self: Any,
    query_embeddings: Tensor,
    k: int,
    top_k_module: Any,
    invalid_ids: Tensor | None,
    r: int = 1,
    return_embeddings: bool = False,
) -> Any:
    """Where the host fails, because too few ids are left, the rest are its padding id 0."""
    query = query_embeddings
    reason = _why_not_module(top_k_module)
    if not reason:
        table = top_k_module._item_embeddings_t.T
        k = min(k, len(table)) if invalid_ids is None else k
        if return_embeddings or not 1 <= k <= MAX_TOP_K or not has_kernel_for(query, table):
            reason = f"k is not 1 to {MAX_TOP_K}, embeddings are wanted, or the types differ"
        elif torch.is_grad_enabled() and (query.requires_grad or table.requires_grad):
            reason = "the scores need a gradient"
    if is_left_to_host("CandidateIndex", query, reason):
        return NotImplemented
    exclude = None if invalid_ids is None else _rows_of(top_k_module).of(invalid_ids)
    scores, rows = retrieval.top_k(query, table, k, exclude=exclude)
    return top_k_module._item_ids[0][rows].masked_fill_(rows < 0, 0), scores.to(table.dtype), None


def metrics(
    eval_state: Any,
    model: Any,
    seq_features: Any,
    target_ids: Tensor,
    min_positive_rating: int = 4,
    target_ratings: Tensor | None = None,
    epoch: str | None = None,
    filter_invalid_ids: bool = True,
    user_max_batch_size: int | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """It holds no scores, so it has no use for `user_max_batch_size`."""
    module, past_ids = eval_state.top_k_module, seq_features.past_ids
    is_usual = (
        type(eval_state.candidate_index) is research("indexing.candidate_index").CandidateIndex
    )
    reason = _why_not_module(module) if is_usual else "the candidate index is replaced"
    if is_left_to_host("eval_metrics_v2_from_tensors", target_ids, reason):
        return NotImplemented
    for target in target_ids.flatten().tolist():
        if target not in eval_state.all_item_ids:
            print(f"missing target_id {target}")
    with torch.inference_mode():
        query = model.encode(
            past_lengths=seq_features.past_lengths,
            past_ids=past_ids,
            past_embeddings=model.get_item_embeddings(past_ids),
            past_payloads=seq_features.past_payloads,
        )
        table, rows = module._item_embeddings_t.T, _rows_of(module)
        targets = rows.of(target_ids[:, 0])
        ranks = retrieval.rank(
            query.to(dtype or query.dtype),
            table,
            targets.clamp(min=0),
            exclude=rows.of(past_ids) if filter_invalid_ids else None,
        )
        ranks.masked_fill_(
            (targets < 0) | (ranks > min(len(table), _MOST_RANKED)), _MOST_RANKED + 1
        )
        return _metrics_of(ranks, target_ratings, min_positive_rating)


def _metrics_of(ranks: Tensor, ratings: Tensor | None, least_rating: int) -> dict[str, Tensor]:
    gains = (ranks + 1).log2().reciprocal()
    hits = {top: ranks <= top for top in (1, 10, 50, 100, 200, 500, 1000)}
    found = {f"ndcg@{top}": gains * hit for top, hit in hits.items() if top <= 200}
    found |= {f"hr@{top}": hit for top, hit in hits.items()} | {"mrr": ranks.reciprocal()}
    if ratings is not None:
        found["ndcg@10_>=4"] = found["ndcg@10"][ratings[:, 0] >= 4]
        liked = (ratings[:, 0] >= least_rating).nonzero()[:, 0]
        found |= {
            f"{name}_>={least_rating}": found[name][liked] for name in ("hr@10", "hr@50", "mrr")
        }
    return found
