"""`SampledSoftmaxLoss` on our loss. It draws negatives by the same call as the host's samplers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from hyperfuse import jagged, retrieval
from hyperfuse._torch.library import MAX_RETRIEVAL_WIDTH
from hyperfuse._torch.private import is_plain, version_of
from hyperfuse.integrations._hosts import why_not_on
from hyperfuse.integrations.generative_recommenders._host import is_left_to_host, research
from hyperfuse.integrations.generative_recommenders._positions import is_plain_lookup
from hyperfuse.nn._hstu.inputs import PLAIN_TENSORS

# For a sampler's ids: their version and the padding row, and whether that row is among them.
_known_ids: Any = WeakTensorKeyDictionary()


def forward(
    self: Any,
    lengths: Tensor,
    output_embeddings: Tensor,
    supervision_ids: Tensor,
    supervision_embeddings: Tensor,
    supervision_weights: Tensor,
    negatives_sampler: Any,
    **kwargs: Any,
) -> Any:
    """Packs each tensor once, and waits for the device once. Nothing is worth checkpointing."""
    if _why_not(self, output_embeddings, supervision_weights, negatives_sampler):
        return NotImplemented
    offsets = jagged.lengths_to_offsets(lengths)
    packed = partial(jagged.from_padded, offsets=offsets, total=int(offsets[-1]))
    return self.jagged_forward(
        output_embeddings=packed(output_embeddings),
        supervision_ids=packed(supervision_ids).long(),
        supervision_embeddings=packed(supervision_embeddings),
        supervision_weights=packed(supervision_weights),
        negatives_sampler=negatives_sampler,
        **kwargs,
    )


def jagged_forward(
    self: Any,
    output_embeddings: Tensor,
    supervision_ids: Tensor,
    supervision_embeddings: Tensor,
    supervision_weights: Tensor,
    negatives_sampler: Any,
    **_payloads: Any,
) -> Any:
    sampler, query, ids = negatives_sampler, output_embeddings, supervision_ids
    if is_left_to_host(
        "SampledSoftmaxLoss", query, _why_not(self, query, supervision_weights, sampler)
    ):
        return NotImplemented
    draw = partial(
        torch.randint, size=(*ids.shape, self._num_to_sample), dtype=ids.dtype, device=ids.device
    )
    table = _table_of(sampler)
    if _is_local(sampler):
        sampled, positives = sampler._all_item_ids[draw(sampler._num_items)], supervision_embeddings
        options = {"normalize": sampler._l2_norm, "eps": sampler._l2_norm_eps}
    else:  # Its table has been normalised.
        sampled, positives = draw(len(table)), sampler.normalize_embeddings(supervision_embeddings)
        options = {"table_ids": sampler._cached_ids}
    loss = retrieval.sampled_softmax_loss(
        query,
        table,
        ids,
        sampled,
        temperature=self._softmax_temperature,
        weights=supervision_weights.to(torch.promote_types(table.dtype, torch.float32)),
        positives=positives.to(table.dtype),
        **options,
    )
    return loss, {}


def _is_local(sampler: Any) -> bool:
    return is_plain(
        sampler, research("modeling.sequential.autoregressive_losses").LocalNegativesSampler
    )


def _table_of(sampler: Any) -> Any:
    return sampler._item_emb.weight if _is_local(sampler) else sampler._cached_embeddings


def _why_not(loss: Any, query: Tensor, weights: Tensor, sampler: Any) -> str:
    model = loss._model
    usual = research("modeling.similarity_module").SequentialEncoderWithLearnedSimilarityModule
    dot_product = research("rails.similarities.dot_product_similarity_fn").DotProductSimilarity
    if getattr(model.similarity_fn, "__func__", None) is not usual.similarity_fn or not is_plain(
        model._ndp_module, dot_product
    ):
        return "the similarity is not the plain dot product"
    if reason := why_not_on(query.device) or _why_not_sampler(sampler):
        return reason
    table = _table_of(sampler)
    if type(table) not in PLAIN_TENSORS or query.shape[-1] > MAX_RETRIEVAL_WIDTH:
        return f"the table is quantised, sharded or over {MAX_RETRIEVAL_WIDTH} wide"
    if not has_kernel_for(query, table):
        return "there is no kernel for these types"
    return "the weights need a gradient" if weights.requires_grad else ""


def has_kernel_for(query: Tensor, table: Tensor) -> bool:
    if query.dtype == table.dtype:
        return not (query.is_cuda and query.dtype == torch.float64)
    return query.itemsize == 2 and table.dtype == torch.float32


def _why_not_sampler(sampler: Any) -> str:
    if not _is_local(sampler):
        in_batch = research("modeling.sequential.autoregressive_losses").InBatchNegativesSampler
        return "" if is_plain(sampler, in_batch) else "the sampler is hooked or replaced"
    embedding = sampler._item_emb
    if not is_plain_lookup(embedding):
        return "the embedding is hooked or replaced, or has sparse, scale_grad_by_freq or max_norm"
    ids, padding = sampler._all_item_ids, embedding.padding_idx
    state = version_of(ids), padding
    if _known_ids.get(ids, (None,))[0] != state:
        _known_ids[ids] = state, padding is not None and bool((ids == padding).any())
    return "the padding row, which gets no gradient, can be drawn" if _known_ids[ids][1] else ""
