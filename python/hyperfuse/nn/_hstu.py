"""The HSTU layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from hyperfuse import hstu
from hyperfuse.nn._cache import HSTUCache
from hyperfuse.nn._checks import Device, check_count

_WEIGHT_DEVIATION = 0.02

# From the names in Meta's STULayer to ours. Its matrices are ours transposed.
_STU_NAMES = {
    "_input_norm_weight": "input_norm.weight",
    "_input_norm_bias": "input_norm.bias",
    "_uvqk_weight": "uvqk.weight",
    "_uvqk_beta": "uvqk.bias",
    "_output_norm_weight": "output_norm.weight",
    "_output_norm_bias": "output_norm.bias",
    "_output_weight": "output.weight",
}


class HSTULayer(nn.Module):
    """`u, v, q, k = split(silu(layer_norm(x) W))`, then `x + linear(dropout(u norm(attention)))`.

    `qk_dim` and `v_dim` are each head's. The defaults give the paper's layer.

    Args:
        max_seq_len: The distances that have their own position weight, and the default `scale`'s
            divisor. Longer sequences work too.
        time_bias, position_bias: The terms of the layer's own relative bias.
        silu_on_u_only, uvqk_bias, output_bias, affine_norms, group_norm, concat_output: Meta's
            `STULayer` differs in these. The last feeds `[u, attention, u norm(attention)]` to the
            output.
        alpha, scale, causal, max_attn_len, min_full_attn_seq_len, contextual_seq_len: As in
            `hstu.attention`.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        qk_dim: int,
        v_dim: int,
        *,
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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("dim", dim)
        check_count("heads", heads)
        check_count("qk_dim", qk_dim, most=256)
        check_count("v_dim", v_dim, most=256)
        check_count("max_seq_len", max_seq_len, most=2**24)
        check_count("num_buckets", num_buckets, least=0, most=1024)
        self.dim, self.heads, self.qk_dim, self.v_dim = dim, heads, qk_dim, v_dim
        self.silu_on_u_only, self.concat_output = silu_on_u_only, concat_output
        self.bucket_divisor = bucket_divisor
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
        self.uvqk = nn.Linear(dim, 2 * heads * (v_dim + qk_dim), uvqk_bias, **where)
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
        seq_offsets: Tensor,
        timestamps: Tensor | None = None,
        *,
        query_timestamps: Tensor | None = None,
        cache: HSTUCache | None = None,
        **options: Any,
    ) -> Tensor:
        """From `[total, dim]` to the same.

        Args:
            cache: `x` holds only new items, which follow the cached ones. All but the targets are
                added to the cache. The result has no gradient.
            options: For `hstu.attention`, such as `num_targets` or `mask`, over the layer's own.
        """
        if x.dim() != 2 or x.shape[1] != self.dim:
            raise ValueError(f"x: expected shape [total, {self.dim}], got {list(x.shape)}")
        with torch.set_grad_enabled(torch.is_grad_enabled() and cache is None):
            u, v, q, k = self._project(x)
            relative = hstu.RelativeBias(
                self.time_weights,
                timestamps,
                query_timestamps,
                self.position_weights,
                self.bucket_divisor,
            )
            options = self._settings | options
            if cache is None:
                attended = self.attention(q, k, v, seq_offsets, relative_bias=relative, **options)
            else:
                attended = self._attend_to_cache(cache, q, k, v, seq_offsets, relative, options)
            by_heads = isinstance(self.output_norm, nn.GroupNorm)
            gated = u * self.output_norm(attended if by_heads else attended.flatten(1)).flatten(1)
            if self.concat_output:
                gated = torch.cat([u, attended.flatten(1), gated], 1)
            result: Tensor = x + self.output(self.dropout(gated))
        return result

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor, **options: Any
    ) -> Tensor:
        """`hstu.attention`, for a subclass to replace."""
        return hstu.attention(q, k, v, seq_offsets, **options)

    def new_cache(
        self, sequences: int, capacity: int, dtype: torch.dtype | None = None
    ) -> HSTUCache:
        """An empty one. `capacity` counts a history's targets too. Under autocast, give `dtype`."""
        weight = self.uvqk.weight
        sizes = (self.heads, self.qk_dim, self.v_dim)
        return HSTUCache(
            sequences, capacity, *sizes, device=weight.device, dtype=dtype or weight.dtype
        )

    @classmethod
    def from_stu(cls, layer: Any, max_seq_len: int) -> "HSTULayer":
        """A copy of a `STULayer` of Meta's that is called with this `max_seq_len`."""
        weight = layer._uvqk_weight
        copy = cls(
            layer._embedding_dim,
            layer._num_heads,
            layer._attention_dim,
            layer._hidden_dim,
            max_seq_len=max_seq_len,
            alpha=layer._attn_alpha,
            dropout=layer._output_dropout_ratio,
            causal=layer._causal,
            max_attn_len=layer._max_attn_len,
            contextual_seq_len=layer._contextual_seq_len,
            time_bias=False,
            position_bias=False,
            silu_on_u_only=True,
            uvqk_bias=True,
            output_bias=False,
            affine_norms=True,
            group_norm=layer._use_group_norm,
            concat_output=True,
            device=weight.device,
            dtype=weight.dtype,
        )
        copy.load_stu_state_dict(layer.state_dict())
        return copy.train(layer.training)

    def load_stu_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Loads a `STULayer`'s, into a layer with the options that `from_stu` gives."""
        if state.keys() != _STU_NAMES.keys():
            raise ValueError(f"state: expected the keys {list(_STU_NAMES)}, got {list(state)}")
        renamed = {ours: state[theirs].t() for theirs, ours in _STU_NAMES.items()}
        expected, got = (
            {name: list(tensor.shape) for name, tensor in tensors.items()}
            for tensors in (self.state_dict(), renamed)
        )
        if got != expected:
            raise ValueError(f"state: expected this layer's weights {expected}, got {got}")
        self.load_state_dict(renamed)

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        uvqk = self.uvqk(self.input_norm(x))
        widths = [self.heads * size for size in (self.v_dim, self.v_dim, self.qk_dim, self.qk_dim)]
        u, *others = (uvqk if self.silu_on_u_only else silu(uvqk)).split(widths, 1)
        by_heads = (rows.unflatten(1, (self.heads, -1)) for rows in others)
        return silu(u) if self.silu_on_u_only else u, *by_heads

    def _attend_to_cache(
        self,
        cache: HSTUCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        new_offsets: Tensor,
        relative: hstu.RelativeBias,
        options: dict[str, Any],
    ) -> Tensor:
        lengths = cache._stage(k, v, relative.timestamps, new_offsets)
        if relative.timestamps is not None:
            relative = relative._replace(timestamps=cache.timestamps)
        options |= {"q_offsets": new_offsets, "seq_lengths": lengths, "relative_bias": relative}
        try:
            attended = self.attention(q, cache.k, cache.v, cache.offsets, **options)
        except ValueError as error:
            if not str(error).startswith("seq_lengths") or lengths.max() <= cache.capacity:
                raise
            raise ValueError(
                f"cache: expected room for {int(lengths.max())} items in sequence "
                f"{int(lengths.argmax())}, got a capacity of {cache.capacity}"
            ) from None
        targets = options.get("num_targets")
        kept = lengths if targets is None else torch.maximum(lengths - targets, cache.lengths)
        cache.lengths.copy_(kept)
        return attended
