"""The modules that hold mHC's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse import mhc
from hyperfuse._torch.checked import checked
from hyperfuse._torch.library import MAX_SINKHORN_ITERS, MAX_STREAMS
from hyperfuse.mhc._sharding import like_parameter
from hyperfuse.nn._checks import Device, as_constants, check_count

# By `init`. `base` decides at first, and as `scale` grows the random `fn` tells the streams apart.
_FIRST_SCALES = {"default": 0.01, "identity": 0.0}
# A stream keeps 95% of itself, at n = 4.
_DIAGONAL_LOGIT = 4.0


class _Projection(nn.Module):
    """Its parameters are never narrower than fp32: a rounded `fn` would move every coefficient."""

    def __init__(
        self,
        dim: int,
        streams: int,
        scales: int,
        eps: float,
        init: str,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        """It has the rows for the first `scales` of the gate, `post` and `comb`."""
        super().__init__()
        check_count("dim", dim)
        check_count("streams", streams, most=MAX_STREAMS)
        if init not in _FIRST_SCALES:
            raise ValueError(f"init: expected one of {list(_FIRST_SCALES)}, got {init!r}")
        if init == "identity" and eps >= 1 / streams:
            raise ValueError(f"eps: expected under {1 / streams} for init='identity', got {eps}")
        self.dim, self.streams, self.eps, self.init = dim, streams, eps, init
        rows = sum([streams, streams, streams**2][:scales])
        wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        self.fn = nn.Parameter(torch.empty(rows, streams * dim, device=device, dtype=wide))
        self.base = nn.Parameter(self.fn.new_empty(rows))
        self.scale = nn.Parameter(self.fn.new_empty(scales))

    def _logits(self, default: float, exact: float) -> Tensor:
        """Returns, for each stream, the logit of the share that `init` asks for."""
        share, margin = (exact, 1e-9) if self.init == "identity" else (default, 1e-3)
        logit = float(torch.tensor(share, device="cpu", dtype=torch.float64).logit(margin))
        return torch.full((self.streams,), logit, device=self.base.device, dtype=self.base.dtype)

    def _first_base(self) -> Tensor:
        """Returns the logits of gates that average the streams."""
        return self._logits(1 / self.streams, 1 / self.streams - self.eps)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises the parameters again, as `init` says."""
        nn.init.normal_(self.fn, std=self.fn.shape[1] ** -0.5)
        nn.init.constant_(self.scale, _FIRST_SCALES[self.init])
        # transformers guards `nn.init` for weights that it has loaded, and that has no copy.
        if not getattr(self.base, "_is_hf_initialized", False):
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

    Its parameters are `fn`, `scale` and `base`. New ones average the streams into `y`, add the
    sublayer's output to each, and mix little.

    Args:
        dim: The width of a stream.
        streams: The number of streams, from 1 to 8.
        sinkhorn_iters, eps, norm_eps, post_mult, mix_streams, post_eps: As in `mhc.pre`.
        out_norm: Adds the parameter `out_norm_weight`, for an RMS norm of `y`.
        out_norm_eps: The epsilon of that norm, or of one whose weight `forward` is given.
        shifted: `forward` takes a `gate`, and also returns the next.
        init: "default", or "identity", which is exactly a plain residual, for a trained model.
        device: That of the parameters.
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
        mix_streams: bool = True,
        post_eps: float = 0.0,
        init: str = "default",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, streams, 2 + mix_streams, eps, init, device, dtype)
        check_count("sinkhorn_iters", sinkhorn_iters, most=MAX_SINKHORN_ITERS)
        if init == "identity" and not 0 < 1 - post_eps <= post_mult:
            raise ValueError(
                "post_mult: expected that post can be 1 for init='identity', "
                f"got post_mult={post_mult} and post_eps={post_eps}"
            )
        self.sinkhorn_iters, self.post_mult, self.shifted = sinkhorn_iters, post_mult, shifted
        self.norm_eps, self.out_norm_eps = norm_eps, out_norm_eps
        self.mix_streams, self.post_eps = mix_streams, post_eps
        self.out_norm_weight = nn.Parameter(self.fn.new_empty(dim)) if out_norm else None
        self.reset_parameters()

    def _first_base(self) -> Tensor:
        gate = super()._first_base()
        post = self._logits(1 / max(self.post_mult, 1), (1 - self.post_eps) / (self.post_mult or 1))
        comb = torch.full_like(gate, _DIAGONAL_LOGIT).diag().flatten()
        return torch.cat([gate, post, comb] if self.mix_streams else [gate, post])

    def reset_parameters(self) -> None:
        """Initialises the parameters again, as `init` says."""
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
        out_norm_weight: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Runs `mhc.pre`, or `mhc.post_pre` if it is given the previous sublayer's output.

        Args:
            x: The streams, `[..., streams, dim]`.
            h, post, comb: The previous sublayer's, as in `mhc.post`.
            gate: In the shifted form, the previous step's `next_gate`.
            out_norm_weight: Fuses an RMS norm whose weight another module holds.

        Returns:
            `y, post, comb`. Given `h`, `x_new` comes before them. In the shifted form `next_gate`
            comes after.
        """
        settings = {
            "sinkhorn_iters": self.sinkhorn_iters,
            "eps": self.eps,
            "norm_eps": self.norm_eps,
            "post_mult": self.post_mult,
            "out_norm_weight": self.out_norm_weight,
            "out_norm_eps": self.out_norm_eps,
            "mix_streams": self.mix_streams,
            "post_eps": self.post_eps,
        }
        weights = self.fn, self.scale, self.base
        return _connect(
            x, h, post, comb, gate, self.shifted, weights, as_constants(settings), out_norm_weight
        )


class HyperHead(_Projection):
    """The collapse after the last sublayer: `mhc.head`. New weights average the streams.

    Args:
        dim, streams, eps, norm_eps, out_norm_eps, init, device, dtype: As in `nn.HyperConnection`.
    """

    @checked
    def __init__(
        self,
        dim: int,
        streams: int = 4,
        *,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        out_norm_eps: float = 1e-6,
        init: str = "default",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, streams, 1, eps, init, device, dtype)
        self.norm_eps, self.out_norm_eps = norm_eps, out_norm_eps
        self.reset_parameters()

    def forward(self, x: Tensor, out_norm_weight: Tensor | None = None) -> Tensor:
        """Returns `[..., dim]`.

        Args:
            x: The streams, `[..., streams, dim]`.
            out_norm_weight: Fuses the model's last RMS norm.
        """
        settings = as_constants(
            {"eps": self.eps, "norm_eps": self.norm_eps, "out_norm_eps": self.out_norm_eps}
        )
        fn = _unrounded("fn", self.fn)
        return mhc.head(x, fn, self.scale, self.base, out_norm_weight=out_norm_weight, **settings)


def _check_unrounded(name: str, tensor: Tensor) -> None:
    if tensor.dtype in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"{name}: expected float32, got {tensor.dtype}, as when a mixed-precision policy "
            "rounds it. Shard the model with hyperfuse.distributed.shard"
        )


@checked
def _unrounded(name: str, tensor: Tensor) -> Tensor:
    _check_unrounded(name, tensor)
    return tensor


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
    out_norm_weight: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Picks the form. Under `torch.fx`, which arguments are None may be known only at run time."""
    for name, tensor in (("fn", weights[0]), ("post", post), ("comb", comb), ("gate", gate)):
        if tensor is not None:
            _check_unrounded(name, tensor)
    if out_norm_weight is not None:
        if settings["out_norm_weight"] is not None:
            raise ValueError("out_norm_weight: expected none, since out_norm=True, got a tensor")
        settings = {**settings, "out_norm_weight": out_norm_weight}
    if shifted == (gate is None):
        expected, got = ("a tensor", "none") if shifted else ("none", "a tensor")
        raise ValueError(f"gate: expected {expected}, since shifted={shifted}, got {got}")
    if h is None and post is None and comb is None:
        if gate is None:
            return mhc.pre(x, *weights, **settings)
        return mhc.pre_shifted(x, gate, *weights, **settings)
    if h is None or post is None:
        missing = "h" if h is None else "post"
        raise ValueError(f"{missing}: expected h, post and comb together, got none")
    if gate is None:
        return mhc.post_pre(h, x, post, comb, *weights, **settings)
    return mhc.post_pre_shifted(h, x, post, comb, gate, *weights, **settings)
