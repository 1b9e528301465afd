"""The HSTU layer."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.functional import silu

from hyperfuse import hstu
from hyperfuse._arguments import checked
from hyperfuse._hooks import is_intercepted
from hyperfuse.nn._cache import HSTUCache, Identity, claim, commit, stage
from hyperfuse.nn._checks import Device, as_constants, check_count, without_further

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
        target_aware: If False, attention treats targets like any other item.
    """

    @checked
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
        target_aware: bool = True,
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
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout: expected 0 to 1, got {dropout}")
        self.dim, self.heads, self.qk_dim, self.v_dim = dim, heads, qk_dim, v_dim
        self.silu_on_u_only, self.concat_output = silu_on_u_only, concat_output
        self.bucket_divisor, self.target_aware = bucket_divisor, target_aware
        self._identity = Identity()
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of format 1 lack these."""
        state = {"target_aware": True, "_identity": Identity()} | state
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
        x = _checked_rows(x, self.dim)
        if isinstance(x, Tensor):
            self._check_suits_weights(x)
        if isinstance(options, Proxy):
            x, options = without_further(x, "options", options), {}
        if "relative_bias" in options:
            raise ValueError("relative_bias: expected none, since the layer has its own, got one")
        if cache is None:
            return self._forward(x, seq_offsets, timestamps, query_timestamps, None, options)

        for name in ("q_offsets", "seq_lengths"):
            if options.get(name) is not None:
                raise ValueError(f"{name}: expected none, since the cache decides it, got a value")
        if isinstance(cache, HSTUCache):
            claim(cache, self._identity, isinstance(x, Proxy) or torch.compiler.is_compiling())
        # An exported graph cannot change buffers under `no_grad`. There, `commit` detaches.
        with nullcontext() if torch.compiler.is_compiling() else torch.no_grad():
            return self._forward(x, seq_offsets, timestamps, query_timestamps, cache, options)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor, **options: Any
    ) -> Tensor:
        """`hstu.attention`, for a subclass to replace."""
        return hstu.attention(q, k, v, seq_offsets, **options)

    @checked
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
        if not hasattr(layer, "_uvqk_weight"):
            raise ValueError(f"layer: expected a STULayer, got {type(layer).__name__}")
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
            target_aware=layer._target_aware,
            device=weight.device,
            dtype=weight.dtype,
        )
        copy.load_stu_state_dict(layer.state_dict())
        return copy.train(layer.training)

    @checked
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
        u, v, q, k = (uvqk if self.silu_on_u_only else silu(uvqk)).split(widths, 1)
        by_heads = (rows.unflatten(1, (self.heads, -1)) for rows in (v, q, k))
        return silu(u) if self.silu_on_u_only else u, *by_heads

    def _check_suits_weights(self, x: Tensor) -> None:
        """PyTorch's own kernels let a meta tensor through, and do not name the argument."""
        weight = self.uvqk._parameters.get("weight")
        if weight is None or (x.device == weight.device and x.dtype == weight.dtype):
            return
        is_plain = (type(self.input_norm), type(self.uvqk)) == (nn.LayerNorm, nn.Linear)
        if not is_plain or is_intercepted(self.input_norm) or is_intercepted(self.uvqk):
            return
        if x.device != weight.device:
            raise ValueError(f"x: expected a tensor on {weight.device}, got one on {x.device}")
        if (
            type(weight) is nn.Parameter
            and not x.is_meta
            and not torch.is_autocast_enabled(x.device.type)
        ):
            raise ValueError(f"x: expected the layer's {weight.dtype}, got {x.dtype}")

    def _forward(
        self,
        x: Tensor,
        seq_offsets: Tensor,
        timestamps: Tensor | None,
        query_timestamps: Tensor | None,
        cache: HSTUCache | None,
        options: dict[str, Any],
    ) -> Tensor:
        u, v, q, k = self._project(x)
        options = as_constants(self._settings | {"bucket_divisor": self.bucket_divisor}) | options
        if cache is not None:
            k, v, seq_offsets, timestamps, q_offsets, seq_lengths, kept_lengths = stage(
                k,
                v,
                seq_offsets,
                timestamps,
                cache=cache,
                query_timestamps=query_timestamps,
                num_targets=options.get("num_targets"),
                bias=options.get("bias"),
                mask=options.get("mask"),
                max_seq_len=options["max_seq_len"],
            )
            options |= {"q_offsets": q_offsets, "seq_lengths": seq_lengths}
        if not self.target_aware:
            options.pop("num_targets", None)
        relative = hstu.RelativeBias(
            self.time_weights,
            timestamps,
            query_timestamps,
            self.position_weights,
            options.pop("bucket_divisor"),
        )
        attended = self.attention(q, k, v, seq_offsets, relative_bias=relative, **options)
        by_heads = isinstance(self.output_norm, nn.GroupNorm)
        gated = u * self.output_norm(attended if by_heads else attended.flatten(1)).flatten(1)
        if self.concat_output:
            gated = torch.cat([u, attended.flatten(1), gated], 1)
        result: Tensor = x + self.output(self.dropout(gated))
        return result if cache is None else commit(result, kept_lengths, cache)


@checked
def _checked_rows(x: Tensor, dim: int) -> Tensor:
    if x.dim() != 2 or x.shape[1] != dim:
        raise ValueError(f"x: expected shape [total, {dim}], got {list(x.shape)}")
    return x
