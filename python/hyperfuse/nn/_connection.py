"""The modules that hold mHC's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse import mhc
from hyperfuse._arguments import checked
from hyperfuse._ops.sharding import like_parameter
from hyperfuse.nn._checks import Device, as_constants, check_count

# So small that `base` decides at first. The random `fn` still tells the streams apart.
_FIRST_SCALE = 0.01
# A stream keeps 95% of itself, at n = 4.
_DIAGONAL_LOGIT = 4.0


def _logit(share: float) -> float:
    return float(torch.tensor(share, device="cpu", dtype=torch.float64).logit(1e-3))


class _Projection(nn.Module):
    """Its parameters are never narrower than fp32: a rounded `fn` would move every coefficient."""

    def __init__(
        self, dim: int, streams: int, is_head: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        check_count("dim", dim)
        check_count("streams", streams, most=8)
        self.dim, self.streams = dim, streams
        rows = streams if is_head else (2 + streams) * streams
        wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        self.fn = nn.Parameter(torch.empty(rows, streams * dim, device=device, dtype=wide))
        self.base = nn.Parameter(self.fn.new_empty(rows))
        self.scale = nn.Parameter(self.fn.new_empty(1 if is_head else 3))

    def _first_base(self) -> Tensor:
        """Gates that average the streams."""
        return torch.full((self.streams,), _logit(1 / self.streams), device=self.base.device)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.fn, std=self.fn.shape[1] ** -0.5)
        self.scale.fill_(_FIRST_SCALE)
        self.base.copy_(like_parameter(self._first_base(), self.base))

    def extra_repr(self) -> str:
        return f"dim={self.dim}, streams={self.streams}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_wide(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype.itemsize >= 4:
                return converted
            return tensor.to(converted.device, torch.float32)

        return super()._apply(keep_wide, recurse)  # type: ignore[no-untyped-call]


class HyperConnection(_Projection):
    """The mHC step before one sublayer: `mhc.pre`, or one of its other forms.

    New weights average the streams into `y`, add the sublayer's output to each, and mix little.

    Args:
        out_norm: Adds `out_norm_weight`, for an RMS norm of `y`.
        shifted: `forward` takes a `gate`, and also returns the next.
        dtype: The parameters are fp32 unless this is float64, and stay so under `to` and `half`.
    """

    @checked
    def __init__(
        self,
        dim: int,
        streams: int = 4,
        *,
        sinkhorn_iters: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        post_mult: float = 2.0,
        out_norm: bool = False,
        out_norm_eps: float = 1e-6,
        shifted: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, streams, False, device, dtype)
        check_count("sinkhorn_iters", sinkhorn_iters, most=100)
        self.sinkhorn_iters, self.post_mult, self.shifted = sinkhorn_iters, post_mult, shifted
        self.eps, self.norm_eps, self.out_norm_eps = eps, norm_eps, out_norm_eps
        self.out_norm_weight = nn.Parameter(self.fn.new_empty(dim)) if out_norm else None
        self.reset_parameters()

    def _first_base(self) -> Tensor:
        gate = super()._first_base()
        post = torch.full_like(gate, _logit(1 / max(self.post_mult, 1)))
        return torch.cat([gate, post, torch.full_like(gate, _DIAGONAL_LOGIT).diag().flatten()])

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.out_norm_weight is not None:
            nn.init.ones_(self.out_norm_weight)

    def forward(
        self,
        x: Tensor,
        h: Tensor | None = None,
        post: Tensor | None = None,
        comb: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns `y, post, comb`.

        Given the previous sublayer's `h`, `post` and `comb`, `x_new` comes before them. In the
        shifted form `next_gate` comes after.
        """
        settings = {
            "sinkhorn_iters": self.sinkhorn_iters,
            "eps": self.eps,
            "norm_eps": self.norm_eps,
            "post_mult": self.post_mult,
            "out_norm_weight": self.out_norm_weight,
            "out_norm_eps": self.out_norm_eps,
        }
        weights = self.fn, self.scale, self.base
        return _connect(x, h, post, comb, gate, self.shifted, weights, as_constants(settings))


class HyperHead(_Projection):
    """The collapse after the last sublayer: `mhc.head`. New weights average the streams."""

    @checked
    def __init__(
        self,
        dim: int,
        streams: int = 4,
        *,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, streams, True, device, dtype)
        self.eps, self.norm_eps = eps, norm_eps
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        settings = as_constants({"eps": self.eps, "norm_eps": self.norm_eps})
        return mhc.head(x, self.fn, self.scale, self.base, **settings)


@checked
def _connect(
    x: Tensor,
    h: Tensor | None,
    post: Tensor | None,
    comb: Tensor | None,
    gate: Tensor | None,
    shifted: bool,
    weights: tuple[Tensor, Tensor, Tensor],
    settings: dict[str, Any],
) -> tuple[Tensor, ...]:
    """Picks the form. Under `torch.fx`, which arguments are None may be known only at run time."""
    if shifted == (gate is None):
        expected, got = ("a tensor", "none") if shifted else ("none", "a tensor")
        raise ValueError(f"gate: expected {expected}, since shifted={shifted}, got {got}")
    if h is None and post is None and comb is None:
        if gate is None:
            return mhc.pre(x, *weights, **settings)
        return mhc.pre_shifted(x, gate, *weights, **settings)
    if h is None or post is None or comb is None:
        missing = "h" if h is None else "post" if post is None else "comb"
        raise ValueError(f"{missing}: expected h, post and comb together, got none")
    if gate is None:
        return mhc.post_pre(h, x, post, comb, *weights, **settings)
    return mhc.post_pre_shifted(h, x, post, comb, gate, *weights, **settings)
