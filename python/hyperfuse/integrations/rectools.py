"""HSTU's layers, its softmax losses and the ranks of held-out items, for RecTools."""

from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hyperfuse import retrieval
from hyperfuse._torch.library import MAX_HEAD_SIZE, MAX_NORM_WIDTH, MAX_RETRIEVAL_WIDTH
from hyperfuse._torch.private import is_plain
from hyperfuse.hstu._layer import AttentionSettings, Batch, LayerSettings, LayerWeights
from hyperfuse.hstu._stack import layers
from hyperfuse.integrations._hosts import falls_back, require, why_not_on
from hyperfuse.nn._hstu.parts import dropout_rate, is_fused_layer_norm, product_dtype

require("rectools", least="0.19", below="0.20")

from pandas import Series
from rectools import Columns
from rectools.dataset.context import get_context
from rectools.models.nn.transformers import hstu as _host
from rectools.models.nn.transformers import lightning, similarity, torch_backbone

__all__ = ["LightningModule", "STULayers", "convert", "rank"]

_Model = TypeVar("_Model")


def _why_not_block(block: Any) -> str:
    if not is_plain(block, _host.STULayer):
        return "a layer is hooked or replaced"
    kinds = {
        "rel_attn": _host.RelativeAttentionBias,
        "output_mlp": nn.Linear,
        "dropout_mlp": nn.Dropout,
        "dropout_attn": nn.Dropout,
        "silu": nn.SiLU,
    }
    widths = {
        "norm_input": len(block.uvqk_proj),
        "norm_attn_output": block.n_heads * block.linear_hidden_dim,
    }
    if not all(is_plain(getattr(block, name), kind) for name, kind in kinds.items()):
        return "a part of a layer is hooked or replaced"
    if not all(is_fused_layer_norm(getattr(block, name), width) for name, width in widths.items()):
        return f"a norm is hooked, replaced or over {MAX_NORM_WIDTH} wide"
    if any(type(weight) not in (Tensor, nn.Parameter) for weight in block.parameters()):
        return "a weight is quantised or sharded"
    if dropout_rate(block.dropout_attn) > 0:
        return "attn_dropout_rate is not 0"
    if max(block.attention_dim, block.linear_hidden_dim) > MAX_HEAD_SIZE:
        return f"the head size is over {MAX_HEAD_SIZE}"
    return ""


def _why_not_masks(present: Tensor, hidden: Tensor | None) -> str:
    """Without its padding a session must have the same distances, and be causal."""
    if (present[:, :-1] & ~present[:, 1:]).any():
        return "a session has padding after an item"
    causal = present.new_ones(present.shape[1], present.shape[1]).triu(1)
    if hidden is None or hidden.dtype != torch.bool or not torch.equal(hidden, causal):
        return "the attention mask is not the causal one"
    return ""


def _weights_of(block: Any) -> LayerWeights:
    first, last, bias = block.norm_input, block.norm_attn_output, block.rel_attn
    return LayerWeights(
        first.weight,
        first.bias,
        block.uvqk_proj,
        None,
        last.weight,
        last.bias,
        block.output_mlp.weight,
        block.output_mlp.bias,
        bias.time_weights if bias.relative_time_attention else None,
        bias.pos_weights if bias.relative_pos_attention else None,
    )


def _settings_of(block: Any) -> LayerSettings:
    sizes = block.n_heads, block.n_heads, block.attention_dim, block.linear_hidden_dim
    epsilons = block.norm_input.eps, block.norm_attn_output.eps
    return LayerSettings(
        *sizes, *epsilons, dropout_rate(block.dropout_mlp), not torch.is_grad_enabled()
    )


class STULayers(_host.STULayers):
    """RecTools' layers, with their arguments and parameters. No work is spent on padding."""

    def forward(
        self,
        seqs: Tensor,
        timeline_mask: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        batch: dict[str, Tensor],
        **kwargs: Any,
    ) -> Any:
        """Returns `[B, N, dim]`, with zeros in the padding.

        Args:
            seqs: `[B, N, dim]`.
            timeline_mask: `[B, N, 1]`, which is False for padding.
            attn_mask, key_padding_mask, batch, **kwargs: As in RecTools' own layers.
        """
        present = timeline_mask.squeeze(-1).bool()
        reason = why_not_on(seqs.device) or _why_not_masks(present, attn_mask)
        if falls_back("RecTools", reason or max(map(_why_not_block, self.stu_blocks), default="")):
            return super().forward(
                seqs, timeline_mask, attn_mask, key_padding_mask, batch, **kwargs
            )
        rows = present.flatten().nonzero().squeeze(1)
        offsets = nn.functional.pad(present.sum(1).cumsum(0), (1, 0))
        batch_of_rows = Batch(offsets)
        if any(block.rel_attn.relative_time_attention for block in self.stu_blocks):
            stamps = batch["unix_ts"]  # [B, N + 1]: a query has the time of the next event.
            times, next_times = (part.flatten()[rows] for part in (stamps[:, :-1], stamps[:, 1:]))
            batch_of_rows = Batch(offsets, times, next_times)
        padded = seqs.flatten(0, 1)
        x = padded.index_select(0, rows)
        for length, group in groupby(self.stu_blocks, lambda block: block.session_max_len):
            weights, settings = zip(
                *((_weights_of(each), _settings_of(each)) for each in group), strict=True
            )
            x = layers(
                x,
                weights,
                settings,
                AttentionSettings(length),
                batch_of_rows,
                product_dtype(x),
                is_transposed=True,
            )
        return x.new_zeros(padded.shape).index_copy_(0, rows, x).view_as(seqs)


def _why_not_scores(backbone: Any) -> str:
    if not is_plain(backbone, torch_backbone.TransformerTorchBackbone):
        return "the backbone is hooked or replaced"
    if not is_plain(backbone.similarity_module, similarity.DistanceSimilarityModule):
        return "the similarity is hooked or replaced"
    return why_not_on(backbone.item_model.device)


def _compared(backbone: Any, sessions: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows whose dot products are RecTools' scores."""
    module = backbone.similarity_module
    if module.distance != "cosine":
        return sessions, items
    return module._get_embeddings_norm(sessions), module._get_embeddings_norm(items)


class LightningModule(lightning.TransformerLightningModule):
    """RecTools' training with the losses "softmax" and "sampled_softmax" fused."""

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Any:
        """Returns a batch's loss.

        Args:
            batch, batch_idx: As in RecTools' own module.
        """
        backbone = self.torch_model
        if self.loss not in ("softmax", "sampled_softmax") or falls_back(
            "RecTools", _why_not_scores(backbone)
        ):
            return super().training_step(batch, batch_idx)
        items = backbone.item_model.get_all_embeddings()
        if falls_back(
            "RecTools",
            f"n_factors is over {MAX_RETRIEVAL_WIDTH}" * (items.shape[1] > MAX_RETRIEVAL_WIDTH),
        ):
            return super().training_step(batch, batch_idx)
        is_used = batch["y"] != 0
        query, table = _compared(backbone, backbone.encode_sessions(batch, items)[is_used], items)
        targets = batch["y"][is_used]
        arguments: dict[str, Any] = {"targets": targets, "sampled": None}
        if self.loss == "sampled_softmax":
            # RecTools counts a negative that is the target too, so no id may equal the target's.
            arguments = {
                "targets": targets,
                "sampled": batch["negatives"][is_used],
                "positives": nn.functional.embedding(targets, table),
                "table_ids": targets.new_zeros(()).expand(len(table)),
            }
        losses = retrieval.sampled_softmax_loss(
            query,
            table,
            temperature=self.logits_t,
            weights=batch["yw"][is_used],
            reduction="none",
            **arguments,
        )
        loss = losses.sum() / (losses > 0).sum()
        self.log(
            self.train_loss_name, loss, on_step=False, on_epoch=True, prog_bar=self.verbose > 0
        )
        return loss


@torch.no_grad()
def rank(model: Any, dataset: Any, held_out: Any, *, filter_viewed: bool = True) -> Any:
    """Returns the place, from 1, that `model.recommend` would give each held-out item.

    Args:
        model: A fitted `HSTUModel`.
        dataset: The users' histories.
        held_out: A data frame with one interaction for each of some users. Its time is that of the
            request.
        filter_viewed: Leaves out the items that a user has seen, as in `recommend`.

    Returns:
        A series with `held_out`'s index. It is NaN for an item that would never be recommended, and
        for a user who has no known item.
    """
    if not getattr(model, "is_fitted", False):
        raise ValueError(f"model: expected a fitted HSTUModel, got {type(model).__name__} unfitted")
    if reason := _why_not_scores(model.torch_model):
        raise ValueError(f"model: expected RecTools' own scores, got one where {reason}")
    users, preparator = held_out[Columns.User], model.data_preparator
    if users.duplicated().any():
        raise ValueError(
            f"held_out: expected one row a user, got {users[users.duplicated()].iloc[0]} twice"
        )
    known = preparator.transform_dataset_u2i(dataset, users.to_numpy(), get_context(held_out))
    loader = preparator.get_dataloader_recommend(known, model.recommend_batch_size)
    sessions, items = model.lightning_model._get_user_item_embeddings(
        loader, model.recommend_torch_device
    )
    # The first rows are those of the padding and other tokens.
    first = preparator.n_item_extra_tokens
    query, table = _compared(model.torch_model, sessions.to(items.device), items[first:])
    rows = users.map(known.user_id_map.to_internal)
    targets = held_out[Columns.Item].map(known.item_id_map.to_internal) - first
    is_known = rows.notna() & (targets >= 0)
    rows, targets = (each[is_known].to_numpy("int64") for each in (rows, targets))
    on_device = partial(torch.tensor, dtype=torch.int64, device=table.device)
    exclusions = {}
    if filter_viewed:
        seen = known.get_user_item_matrix(include_weights=False, include_warm_items=True)[rows][
            :, first:
        ]
        exclusions = {"exclude": on_device(seen.indices), "exclude_offsets": on_device(seen.indptr)}
    ranks = retrieval.rank(query[on_device(rows)], table, on_device(targets), **exclusions)
    found = Series(float("nan"), held_out.index, name=Columns.Rank)
    found[is_known.to_numpy()] = (
        ranks.double().masked_fill(ranks > len(table), torch.nan).cpu().numpy()
    )
    return found


def convert(model: _Model, layers_type: type = STULayers) -> _Model:
    """Moves a model to our layers and losses, and returns it.

    Its weights and its optimiser's state stay. A lightning module of your own stays too.

    Args:
        model: An `HSTUModel`, fitted or not. It is changed in place.
        layers_type: RecTools' own `STULayers` moves it back.
    """
    kinds = (_host.STULayers, STULayers)
    if layers_type not in kinds:
        raise ValueError(f"layers_type: expected RecTools' STULayers or ours, got {layers_type}")
    if not isinstance(model, _host.HSTUModel):
        raise ValueError(f"model: expected an HSTUModel, got {type(model).__name__}")
    if model.transformer_layers_type not in kinds:
        raise ValueError(f"model: expected STULayers, got {model.transformer_layers_type.__name__}")
    model.transformer_layers_type = layers_type
    trainings = (lightning.TransformerLightningModule, LightningModule)
    if model.lightning_module_type in trainings:
        model.lightning_module_type = trainings[kinds.index(layers_type)]
    if model.is_fitted:
        module = model.lightning_model
        module.__class__ = model.lightning_module_type
        module.torch_model.transformer_layers.__class__ = layers_type
        # A saved model is rebuilt from this.
        module.model_config = module.hparams["model_config"] = model.get_config(simple_types=True)
    return model
