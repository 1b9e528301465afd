"""The HSTU layer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

from hyperfuse import hstu
from hyperfuse._arguments import checked
from hyperfuse._hooks import is_plain
from hyperfuse._nested import forward_nested, is_nested
from hyperfuse._ops import hstu_layer as _ops
from hyperfuse.nn import _cached_model as model
from hyperfuse.nn import _hstu_fused as fused
from hyperfuse.nn._cache import HSTUCache, Identity, claim, commit, hand_on, stage
from hyperfuse.nn._cached_call import check_no_dropout, without_dropout, without_gradients
from hyperfuse.nn._checks import (
    Device,
    as_constants,
    check_count,
    refuse_while_traced,
    without_further,
)
from hyperfuse.nn._graph_branch import Branch, branch_if_captured
from hyperfuse.nn._layer_chain import undo_earlier_layers
from hyperfuse.nn._layer_pages import PAGE_ARGUMENTS, LayerPages, page_arguments
from hyperfuse.nn._stu import STU_NAMES, stu_arguments

_WEIGHT_DEVIATION = 0.02


class HSTULayer(nn.Module):
    """`u, v, q, k = split(silu(layer_norm(x) W))`, then `x + linear(dropout(u norm(attention)))`.

    `qk_dim` and `v_dim` are each head's. The defaults give the paper's layer.

    Args:
        kv_heads: The heads of `k` and `v`: a divisor of `heads`, and by default that.
        max_seq_len: The distances that have their own position weight, and the default `scale`'s
            divisor. Longer sequences work too.
        time_bias, position_bias: The terms of the layer's own relative bias.
        silu_on_u_only, uvqk_bias, output_bias, affine_norms, group_norm, concat_output: Meta's
            `STULayer` differs in these. The last feeds `[u, attention, u norm(attention)]` to the
            output.
        alpha, scale, causal, max_attn_len, min_full_attn_seq_len, contextual_seq_len: As in
            `hstu.attention`.
        target_aware: If False, attention treats targets like any other item.
        recompute: Keeps only the input and attention's result for the backward.
    """

    @checked
    def __init__(
        self,
        dim: int,
        heads: int,
        qk_dim: int,
        v_dim: int,
        *,
        kv_heads: int | None = None,
        max_seq_len: int = 1024,
        alpha: float = 1.0,
        scale: float | None = None,
        dropout: float = 0.0,
        eps: float = 1e-6,
        causal: bool = True,
        max_attn_len: int = 0,
        min_full_attn_seq_len: int = 0,
        contextual_seq_len: int = 0,
        time_bias: bool = True,
        position_bias: bool = True,
        num_buckets: int = 128,
        bucket_divisor: float = 0.301,
        silu_on_u_only: bool = False,
        uvqk_bias: bool = False,
        output_bias: bool = True,
        affine_norms: bool = False,
        group_norm: bool = False,
        concat_output: bool = False,
        target_aware: bool = True,
        recompute: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("dim", dim)
        check_count("heads", heads)
        kv_heads = heads if kv_heads is None else kv_heads
        if kv_heads < 1 or heads % kv_heads:
            raise ValueError(f"kv_heads: expected a divisor of the {heads} heads, got {kv_heads}")
        check_count("qk_dim", qk_dim, most=256)
        check_count("v_dim", v_dim, most=256)
        check_count("max_seq_len", max_seq_len, most=2**24)
        check_count("num_buckets", num_buckets, least=0, most=1024)
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout: expected 0 to 1, got {dropout}")
        self.dim, self.heads, self.qk_dim, self.v_dim = dim, heads, qk_dim, v_dim
        self.silu_on_u_only, self.concat_output = silu_on_u_only, concat_output
        self.bucket_divisor, self.target_aware = bucket_divisor, target_aware
        self.kv_heads, self.recompute = kv_heads, recompute
        self._identity = Identity()
        self._casts_weights = False  # To the rows' type, as the layers of `from_stu` do.
        self._settings: dict[str, Any] = {
            "max_seq_len": max_seq_len,
            "alpha": alpha,
            "scale": 1 / max_seq_len if scale is None else scale,
            "causal": causal,
            "max_attn_len": max_attn_len,
            "min_full_attn_seq_len": min_full_attn_seq_len,
            "contextual_seq_len": contextual_seq_len,
        }

        where: dict[str, Any] = {"device": device, "dtype": dtype}
        width = heads * v_dim
        self.input_norm = nn.LayerNorm(dim, eps, affine_norms, **where)
        self.uvqk = nn.Linear(dim, (heads + kv_heads) * (v_dim + qk_dim), uvqk_bias, **where)
        self.output_norm = (
            nn.GroupNorm(heads, heads, eps, affine_norms, **where)
            if group_norm
            else nn.LayerNorm(width, eps, affine_norms, **where)
        )
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(3 * width if concat_output else width, dim, output_bias, **where)
        self.time_weights = (
            nn.Parameter(torch.empty(num_buckets + 1, **where)) if time_bias else None
        )
        self.position_weights = (
            nn.Parameter(torch.empty(2 * max_seq_len - 1, **where)) if position_bias else None
        )
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of formats 1 and 2 lack some of these."""
        state = {"target_aware": True, "recompute": False, "_identity": Identity()} | state
        state.setdefault("_casts_weights", False)
        state.setdefault("kv_heads", state["heads"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def reset_parameters(self) -> None:
        self.input_norm.reset_parameters()
        self.output_norm.reset_parameters()
        nn.init.xavier_uniform_(self.output.weight)
        for weight in (self.uvqk.weight, self.time_weights, self.position_weights):
            if weight is not None:
                nn.init.normal_(weight, std=_WEIGHT_DEVIATION)
        for bias in (self.uvqk.bias, self.output.bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(
        self,
        x: Tensor,
        seq_offsets: Tensor | None = None,
        timestamps: Tensor | None = None,
        *,
        query_timestamps: Tensor | None = None,
        cache: HSTUCache | LayerPages | None = None,
        **options: Any,
    ) -> Tensor:
        """From `[total, dim]` to the same, or from a nested `[B, j, dim]` to the same.

        Args:
            cache: `x` holds only new items, which follow the cached ones. All but the targets are
                added to the cache. A backward through the call raises.
            options: For `hstu.attention`, such as `num_targets` or `mask`, over the layer's own.
        """
        if is_nested(x):
            options |= {"timestamps": timestamps, "query_timestamps": query_timestamps}
            return forward_nested(
                partial(HSTULayer.forward, self), x, seq_offsets, cache=cache, **options
            )
        x, options = self._checked_inputs(x, options)
        batch = seq_offsets, timestamps, query_timestamps
        if cache is None:
            x, update = self._step(x, None, *batch, options)
            return x + update
        if isinstance(cache, LayerPages):
            with without_gradients():
                x, update = self._paged_step(x, None, *batch, options, cache)
                return (x + update).detach()

        if (
            isinstance(x, Proxy)
            or torch.compiler.is_compiling()
            or not isinstance(cache, HSTUCache)
        ):
            return self._forward_with_slots(x, batch, options, cache, is_traced=True)
        with cache._claim.lock:
            try:
                return self._forward_with_slots(x, batch, options, cache, is_traced=False)
            except BaseException:
                undo_earlier_layers(x)
                raise

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor, **options: Any
    ) -> Tensor:
        """`hstu.attention`, for a subclass to replace."""
        return hstu.attention(q, k, v, seq_offsets, **options)

    @checked
    def new_cache(
        self,
        sequences: int,
        capacity: int,
        dtype: torch.dtype | None = None,
        *,
        approximate: bool = False,
    ) -> HSTUCache:
        """An empty one. `capacity` counts a history's targets too. Under autocast, give `dtype`.

        Args:
            approximate: Lets a history grow although that changes the results of earlier layers.
        """
        weight = self.uvqk.weight
        sizes = (self.kv_heads, self.qk_dim, self.v_dim)
        return HSTUCache(
            sequences,
            capacity,
            *sizes,
            device=weight.device,
            dtype=dtype or weight.dtype,
            approximate=approximate,
        )

    @classmethod
    def from_stu(cls, layer: Any, max_seq_len: int, *, recompute: bool = False) -> "HSTULayer":
        """A copy of a `STULayer` of Meta's that is called with this `max_seq_len`."""
        options = stu_arguments(layer)
        sizes = [options.pop(name) for name in ("dim", "heads", "qk_dim", "v_dim")]
        copy = cls(*sizes, max_seq_len=max_seq_len, recompute=recompute, **options)
        copy._casts_weights = True
        copy.load_stu_state_dict(layer.state_dict())
        return copy.train(layer.training)

    @checked
    def load_stu_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Loads a `STULayer`'s, into a layer with the options that `from_stu` gives."""
        if state.keys() != STU_NAMES.keys():
            raise ValueError(f"state: expected the keys {list(STU_NAMES)}, got {list(state)}")
        renamed = {ours: state[theirs].t() for theirs, ours in STU_NAMES.items()}
        expected, got = (
            {name: list(tensor.shape) for name, tensor in tensors.items()}
            for tensors in (self.state_dict(), renamed)
        )
        if got != expected:
            raise ValueError(f"state: expected this layer's weights {expected}, got {got}")
        self.load_state_dict(renamed)

    def _checked_inputs(self, x: Tensor, options: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        x = _checked_rows(x, self.dim)
        if isinstance(x, Tensor):
            self._check_suits_weights(x)
        if isinstance(options, Proxy):
            x, options = without_further(x, "options", options), {}
        if "relative_bias" in options:
            raise ValueError("relative_bias: expected none, since the layer has its own, got one")
        if options.get("q_offsets") is not None or options.get("q_lengths") is not None:
            raise ValueError(
                "q_offsets: expected none, since each row of x is a query, got a value"
            )
        return x, options

    def _check_suits_weights(self, x: Tensor) -> None:
        """PyTorch's own kernels let a meta tensor through, and do not name the argument."""
        weight = self._modules["uvqk"]._parameters.get("weight")  # type: ignore[union-attr]
        if weight is None or (x.device == weight.device and x.dtype == weight.dtype):
            return
        if not is_plain(self.input_norm, nn.LayerNorm) or not is_plain(self.uvqk, nn.Linear):
            return
        if x.device != weight.device:
            raise ValueError(f"x: expected a tensor on {weight.device}, got one on {x.device}")
        if (
            type(weight) is nn.Parameter
            and not self._casts_weights
            and not x.is_meta
            and not torch.is_autocast_enabled(x.device.type)
        ):
            raise ValueError(f"x: expected the layer's {weight.dtype}, got {x.dtype}")

    def _attention_options(
        self,
        seq_offsets: Tensor | None,
        timestamps: Tensor | None,
        query_timestamps: Tensor | None,
        options: dict[str, Any],
    ) -> dict[str, Any]:
        if "max_seq_len" in options:
            self._check_scale_is_known(options)
        settings = as_constants(self._settings | {"bucket_divisor": self.bucket_divisor})
        times = {"timestamps": timestamps, "query_timestamps": query_timestamps}
        return settings | options | times | {"seq_offsets": seq_offsets}

    def _check_scale_is_known(self, options: dict[str, Any]) -> None:
        """A call's `max_seq_len` gives the size of its `bias` or `mask`, and not the scale."""
        own = self._settings["max_seq_len"]
        if (
            all(options.get(name) is None for name in ("bias", "mask"))
            and "scale" not in options
            and self._settings["scale"] == 1 / own
            and (isinstance(options["max_seq_len"], Proxy) or options["max_seq_len"] != own)
        ):
            raise ValueError(
                f"max_seq_len: expected the layer's {own}, which set its scale, or else a `scale` "
                f"too, got {options['max_seq_len']}"
            )

    def _step(
        self,
        x: Tensor,
        update: Tensor | None,
        seq_offsets: Tensor | None,
        timestamps: Tensor | None,
        query_timestamps: Tensor | None,
        options: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        """The layer's input is `x + update`. Returns that, and the update that this layer makes.

        So a stack adds each residual within the next layer's norm.
        """
        options = self._attention_options(seq_offsets, timestamps, query_timestamps, options)
        if self._keeps_attention() and (
            arguments := fused.whole_layer_arguments(self, x, update, options)
        ):
            results = _ops.layer.call(**arguments, target_aware=self.target_aware)
            return results["x_new"], results["next_update"]
        if self.recompute and self.training:
            refuse_while_traced("recompute", x)
        if self.recompute and fused.can_checkpoint(x):
            x = x if update is None else x + update
            return x, checkpoint(partial(self._update_of, options=options), x, use_reentrant=False)
        x, u, vqk = self._project(x, update, options)
        return x, self._output(self._attend(*self._by_heads(vqk), options), u)

    def _paged_step(
        self,
        x: Tensor,
        update: Tensor | None,
        seq_offsets: Tensor | None,
        timestamps: Tensor | None,
        query_timestamps: Tensor | None,
        options: dict[str, Any],
        cache: LayerPages,
        branch: Branch | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`_step` on new items. The options include `page_table` and `cached_lengths`.

        Attention waits for the `branch` that computes those lengths.
        """
        if not self._keeps_attention():
            raise ValueError("cache: expected none, since a layer replaces `attention`, got pages")
        _refuse_with_cache(options, "seq_lengths", "bias", "mask")
        x = self._without_dropout(x, cache)
        options = self._attention_options(seq_offsets, timestamps, query_timestamps, options)
        # A graph gains nothing from the whole layer's operator, which only saves host time.
        if not (branch or torch.compiler.is_compiling()) and (
            arguments := fused.whole_layer_arguments(self, x, update, options)
        ):
            arguments.update(
                zip(PAGE_ARGUMENTS, page_arguments(arguments["uvqk_weight"], cache), strict=True)
            )
            results = _ops.paged_layer.call(**arguments, target_aware=self.target_aware)
            return results["x_new"], results["next_update"]
        x, u, vqk = self._project(x, update, options)
        q, k, v = self._by_heads(vqk)
        for name in ("q_offsets", "seq_lengths", "bias", "mask"):
            options.pop(name, None)
        options |= dict(zip(PAGE_ARGUMENTS, page_arguments(k, cache), strict=True))
        options["q_offsets"] = _checked_offsets(options.pop("seq_offsets"))
        relative = self._relative_bias(options.pop("timestamps"), options)
        if branch:
            branch.join()
        attended = hstu.paged_attention(
            q,
            k,
            v,
            relative_bias=relative,
            target_aware=self.target_aware,
            saturate=False,
            **options,
        )
        return x, self._output(attended, u)

    def _keeps_attention(self) -> bool:
        return type(self).attention is HSTULayer.attention and "attention" not in self.__dict__

    def _update_of(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        _, u, vqk = self._project(x, None, options)
        return self._output(self._attend(*self._by_heads(vqk), options), u)

    def _project(
        self, x: Tensor, update: Tensor | None, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`x + update`; `u` before its SiLU; and `v, q, k` side by side."""
        modules: dict[str, Any] = self._modules  # `nn.Module`'s attributes are slow.
        norm, uvqk = modules["input_norm"], modules["uvqk"]
        batch = options["seq_offsets"], options.get("seq_lengths"), options.get("num_targets")
        if fused.is_fused_layer_norm(norm, self.dim):
            eps = as_constants({"eps": norm.eps})["eps"]
            normed, x = fused.input_norm(
                x, update, norm.weight, norm.bias, eps, is_plain(uvqk, nn.Linear), *batch
            )
        else:
            x = x if update is None else x + update
            normed = norm(fused.with_finite_spare_rows(x, *batch))
        u, vqk = self._linear(uvqk, normed).split_with_sizes(
            [self.heads * self.v_dim, sum(self._vqk_widths())], 1
        )
        return x, u, vqk if self.silu_on_u_only else hstu.silu(vqk)

    def _vqk_widths(self) -> list[int]:
        return [self.kv_heads * self.v_dim, self.heads * self.qk_dim, self.kv_heads * self.qk_dim]

    def _by_heads(self, vqk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`q, k, v`."""
        v, q, k = vqk.split_with_sizes(self._vqk_widths(), 1)
        k, v = (torch.unflatten(each, 1, (self.kv_heads, -1)) for each in (k, v))
        return torch.unflatten(q, 1, (self.heads, -1)), k, v

    def _relative_bias(
        self, timestamps: Tensor | None, options: dict[str, Any]
    ) -> hstu.RelativeBias:
        """Takes its other members out of `options`."""
        return hstu.RelativeBias(
            self.time_weights,
            timestamps,
            options.pop("query_timestamps"),
            self.position_weights,
            options.pop("bucket_divisor"),
        )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        options = dict(options)
        if not self.target_aware:
            options.pop("num_targets", None)
        seq_offsets = options.pop("seq_offsets")
        relative = self._relative_bias(options.pop("timestamps"), options)
        return self.attention(q, k, v, seq_offsets, relative_bias=relative, **options)

    def _forward_with_slots(
        self,
        x: Tensor,
        batch: tuple[Tensor | None, Tensor | None, Tensor | None],
        options: dict[str, Any],
        cache: Any,
        is_traced: bool,
    ) -> Tensor:
        _refuse_with_cache(options, "seq_lengths")
        if isinstance(cache, HSTUCache):
            claim(cache, self._identity, is_traced)
        elif self.recompute and self.training:  # An input of a graph, which may be None.
            refuse_while_traced("recompute", cache)
        x = self._without_dropout(x, cache)
        weights, branch = model.weights_of(self), branch_if_captured(x)
        for_later = (
            model.lookahead_of(self, options),
            model.hash_of(model.overrides_of(self, options)),
        )
        with without_gradients():
            options = self._attention_options(*batch, options)
            _, u, vqk = self._project(x, None, options)
            q, k, v = self._by_heads(vqk)
            k, v, slots, times, q_offsets, seq_lengths, kept, checksum = stage(
                k,
                v,
                options["seq_offsets"],
                options["timestamps"],
                cache=cache,
                query_timestamps=options["query_timestamps"],
                num_targets=options.get("num_targets"),
                bias=options.get("bias"),
                mask=options.get("mask"),
                max_seq_len=options["max_seq_len"],
                x=x,
                weights=weights,
                seed=model.hash_of(model.settings_of(self)),
                branch=branch,
            )
            options |= {"seq_offsets": slots, "timestamps": times}
            options |= {"q_offsets": q_offsets, "seq_lengths": seq_lengths}
            result = x + self._output(self._attend(q, k, v, options), u)
            result = commit(result, kept, cache, checksum)
        return hand_on(result, x, weights, cache, (seq_lengths, q_offsets, kept), *for_later)

    def _without_dropout(self, x: Tensor, cache: Any) -> Tensor:
        if isinstance(x, Proxy):
            return without_dropout(x, self.dropout, cache)
        check_no_dropout(self._modules["dropout"])
        return x

    def _linear(self, linear: nn.Linear, x: Tensor) -> Tensor:
        if self._casts_weights and is_plain(linear, nn.Linear):
            return fused.linear_as(x, linear.weight, linear.bias)
        result: Tensor = linear(x)
        return result

    def _output(self, attended: Tensor, u: Tensor) -> Tensor:
        return self._linear(self.output, self._gate(attended, u))

    def _gate(self, attended: Tensor, u: Tensor) -> Tensor:
        norm, dropout = self.output_norm, self.dropout
        if fused.is_fused_output_norm(norm, self.heads, self.v_dim):
            # A graph from `torch.fx` must still follow `train` and `eval`.
            drops = is_plain(dropout, nn.Dropout) and not isinstance(u, Proxy)
            settings = fused.gate_settings(
                norm, self.concat_output, fused.dropout_rate(dropout) if drops else 0.0
            )
            gated = fused.gated_norm(attended, u, norm.weight, norm.bias, settings)
            return gated if drops else dropout(gated)
        u, flat = silu(u), attended.flatten(1)
        gated = u * norm(attended if isinstance(norm, nn.GroupNorm) else flat).flatten(1)
        parts = torch.cat([u, flat, gated], 1) if self.concat_output else gated
        dropped: Tensor = dropout(parts)
        return dropped


@checked
def _checked_rows(x: Tensor, dim: int) -> Tensor:
    if x.dim() != 2 or x.shape[1] != dim:
        raise ValueError(f"x: expected shape [total, {dim}], got {list(x.shape)}")
    return x


@checked
def _checked_offsets(seq_offsets: Tensor) -> Tensor:
    return seq_offsets


def _refuse_with_cache(options: dict[str, Any], *names: str) -> None:
    for name in names:
        if options.get(name) is not None:
            raise ValueError(f"{name}: expected none with this cache, got a value")
