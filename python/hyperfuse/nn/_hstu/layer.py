"""The HSTU layer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse import hstu
from hyperfuse._torch.checked import checked
from hyperfuse._torch.library import MAX_HEAD_SIZE, ops
from hyperfuse._torch.nested import forward_nested, is_nested
from hyperfuse.hstu._layer import total
from hyperfuse.hstu._norm import GATES, concat_number, gated_parts, is_rms, number_of
from hyperfuse.hstu._targets import take_rows
from hyperfuse.nn._cache.cached_call import without_gradients
from hyperfuse.nn._cache.layer_pages import LayerPages
from hyperfuse.nn._cache.slots import HSTUCache, Identity
from hyperfuse.nn._checks import Device, check_count, keys_dtype
from hyperfuse.nn._hstu import route
from hyperfuse.nn._hstu.inputs import inputs_of, known_options, rows_for
from hyperfuse.nn._hstu.stu import STU_NAMES, STU_OPTIONS, stu_arguments
from hyperfuse.nn._hstu.with_shards import forward_with_shards, shards_of
from hyperfuse.nn._hstu.with_slots import forward_with_slots

_MAX_POSITIONS, _MAX_LAST_BUCKET = ops.query("max_positions"), ops.query("max_last_bucket")
_WEIGHT_DEVIATION = 0.02


class HSTULayer(nn.Module):
    """The HSTU paper's layer, with its own relative bias.

    It computes `u, v, q, k = split(silu(layer_norm(x) W))`, and then
    `x + linear(dropout(u * layer_norm(attention(q, k, v))))`.

    Args:
        dim: The width of a row.
        heads: The number of attention heads.
        qk_dim: The size of each head of `q` and `k`.
        v_dim: The size of each head of `v` and `u`.
        kv_heads: The heads of `k` and `v`: a divisor of `heads`, and by default that.
        max_seq_len: The distances that have their own position weight, and the default `scale`'s
            divisor. Longer sequences work too.
        alpha, scale, causal, max_attn_len: As in `hstu.attention`.
        min_full_attn_seq_len, contextual_seq_len: As in `hstu.attention`.
        dropout: The share of values that training drops before the second product.
        eps: The epsilon of both norms.
        time_bias: Whether the relative bias has a term for the time between two items.
        position_bias: Whether it has a term for their distance.
        num_buckets, bucket_divisor: As in `hstu.time_buckets`.
        silu_on_u_only: Leaves `v`, `q` and `k` without SiLU.
        uvqk_bias: Whether the first product has a bias.
        output_bias: Whether the second product has a bias.
        affine_norms: Whether the norms have weights.
        group_norm: Normalises each head of attention's result on its own.
        concat_output: As `concat` in `hstu.gated_norm`.
        norm: "layer" or "rms", for both norms. "rms" cannot go with `group_norm`.
        gate: As in `hstu.gated_norm`.
        target_aware: If False, attention treats targets like any other item.
        recompute: Keeps only the input and attention's result. The backward then repeats the norms
            and the first product.
        device, dtype: Those of the weights.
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
        concat_output: bool | str = False,
        norm: str = "layer",
        gate: str = "silu",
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
        check_count("qk_dim", qk_dim, most=MAX_HEAD_SIZE)
        check_count("v_dim", v_dim, most=MAX_HEAD_SIZE)
        check_count("max_seq_len", max_seq_len, most=_MAX_POSITIONS)
        check_count("num_buckets", num_buckets, least=0, most=_MAX_LAST_BUCKET)
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout: expected 0 to 1, got {dropout}")
        if is_rms(norm) and group_norm:
            raise ValueError("norm: expected 'layer', since group_norm is on, got 'rms'")
        number_of("gate", gate, GATES)
        parts = gated_parts(bool(concat_output), concat_number("concat_output", concat_output))
        self.dim, self.heads, self.qk_dim, self.v_dim = dim, heads, qk_dim, v_dim
        self.silu_on_u_only, self.concat_output = silu_on_u_only, concat_output
        self.bucket_divisor, self.target_aware = bucket_divisor, target_aware
        self.kv_heads, self.recompute, self.gate = kv_heads, recompute, gate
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
        width, kind = heads * v_dim, nn.RMSNorm if is_rms(norm) else nn.LayerNorm
        self.input_norm = kind(dim, eps, affine_norms, **where)
        self.uvqk = nn.Linear(dim, (heads + kv_heads) * (v_dim + qk_dim), uvqk_bias, **where)
        self.output_norm = (
            nn.GroupNorm(heads, heads, eps, affine_norms, **where)
            if group_norm
            else kind(width, eps, affine_norms, **where)
        )
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(parts * width, dim, output_bias, **where)
        self.time_weights = (
            nn.Parameter(torch.empty(num_buckets + 1, **where)) if time_bias else None
        )
        self.position_weights = (
            nn.Parameter(torch.empty(2 * max_seq_len - 1, **where)) if position_bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new weights."""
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
        """Returns the layer's result, which has the shape of `x`.

        Args:
            x: `[total, dim]`, or a jagged nested `[B, j, dim]`.
            seq_offsets: `[B + 1]`, where the sequences start. A nested `x` needs none.
            timestamps, query_timestamps: `[total]`, for the time bias, as in `hstu.RelativeBias`.
            cache: `x` holds only new items, which follow the cached ones. The cache keeps them,
                except the targets. A backward through the call raises.
            **options: For `hstu.attention`, such as `num_targets` or `mask`, over the layer's own.
                With `targets_only`, the sum of `num_targets`, the result has only those rows. With
                `shards`, `x` and the result are this rank's rows.
        """
        if (shards := shards_of(options)) is not None:
            times = timestamps, query_timestamps
            return forward_with_shards(
                self, x, seq_offsets, times, options | {"cache": cache}, shards
            )
        if is_nested(x):
            options |= {"timestamps": timestamps, "query_timestamps": query_timestamps}
            return forward_nested(
                partial(HSTULayer.forward, self), x, seq_offsets, cache=cache, **options
            )
        x, options, targets = known_options(rows_for(self, x), seq_offsets, options)
        has_pages = isinstance(cache, LayerPages)
        inputs = inputs_of(seq_offsets, timestamps, query_timestamps, options, has_pages)
        if cache is None:
            if targets is not None:
                return route.step_on_targets(self, x, None, inputs, targets)
            return total(*route.step(self, x, None, inputs))
        if isinstance(cache, LayerPages):
            with without_gradients():
                x = total(*route.step(self, x, None, inputs, cache)).detach()
        else:
            x = forward_with_slots(self, x, inputs, cache)
        return x if targets is None else take_rows(x, targets.rows)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor, **options: Any
    ) -> Tensor:
        """Calls `hstu.attention`. A subclass may replace it.

        Args:
            q, k, v, seq_offsets, **options: As in `hstu.attention`.
        """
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
        """Returns an empty cache for a fixed batch.

        Args:
            sequences: The number of slots.
            capacity: The rows of a slot. It counts a call's targets too.
            dtype: By default autocast's type if that is on, and otherwise the weights'.
            approximate: Lets a history grow although that changes the results of earlier layers.
        """
        weight = self.uvqk.weight
        sizes = (self.kv_heads, self.qk_dim, self.v_dim)
        return HSTUCache(
            sequences,
            capacity,
            *sizes,
            device=weight.device,
            dtype=dtype or keys_dtype(weight),
            approximate=approximate,
        )

    @classmethod
    def stu(cls, dim: int, heads: int, qk_dim: int, v_dim: int, **options: Any) -> "HSTULayer":
        """Returns a new layer whose defaults are those of Meta's `STULayer`.

        Args:
            dim, heads, qk_dim, v_dim, **options: As in `nn.HSTULayer`.
        """
        layer = cls(dim, heads, qk_dim, v_dim, **STU_OPTIONS | options)
        if "alpha" not in options:
            layer._settings["alpha"] = layer.qk_dim**-0.5
        return layer

    @classmethod
    def from_stu(cls, layer: Any, max_seq_len: int, *, recompute: bool = False) -> "HSTULayer":
        """Copies a layer of Meta's or TorchEasyRec's, with its weights and options.

        Args:
            layer: A `STULayer`.
            max_seq_len: The one with which that layer is called.
            recompute: As in `nn.HSTULayer`.
        """
        options = stu_arguments(layer)
        sizes = [options.pop(name) for name in ("dim", "heads", "qk_dim", "v_dim")]
        copy = cls(*sizes, max_seq_len=max_seq_len, recompute=recompute, **options)
        copy._casts_weights = True
        copy.load_stu_state_dict(layer.state_dict())
        return copy.train(layer.training)

    @checked
    def load_stu_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Loads a `STULayer`'s weights into a layer with the options that `from_stu` gives.

        Args:
            state: The `state_dict` of the `STULayer`.
        """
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

    def _keeps_attention(self) -> bool:
        return type(self).attention is HSTULayer.attention and "attention" not in self.__dict__

    def _vqk_widths(self) -> list[int]:
        return [self.kv_heads * self.v_dim, self.heads * self.qk_dim, self.kv_heads * self.qk_dim]
