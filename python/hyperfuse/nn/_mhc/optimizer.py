"""An optimiser's settings for mHC's weights."""

from typing import Any

from torch import nn

from hyperfuse._torch.checked import checked
from hyperfuse.nn._mhc.connection import HyperConnection, HyperHead


@checked
def parameter_groups(
    model: nn.Module, *, weight_decay: float = 0.0, mhc_lr: float | None = None
) -> list[dict[str, Any]]:
    """Returns the model's trainable weights as groups for an optimiser.

    Args:
        model: Any model that has our mHC modules.
        weight_decay: Only matrices get it. It would pull `base` away from the plain residual, and
            `scale` to zero.
        mhc_lr: A learning rate for mHC's `fn`, `scale` and `base`, which need a higher one than a
            trained model's other weights.
    """
    for name, value in (("weight_decay", weight_decay), ("mhc_lr", mhc_lr)):
        if value is not None and not value >= 0:
            raise ValueError(f"{name}: expected at least 0, got {value}")
    of_mhc = {
        id(weight)
        for module in model.modules()
        if mhc_lr is not None and isinstance(module, HyperConnection | HyperHead)
        for weight in (module.fn, module.scale, module.base)
    }
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for weight in model.parameters():
        if weight.requires_grad:
            groups.setdefault((id(weight) in of_mhc, weight.dim() > 1), []).append(weight)
    return [
        {"params": weights, "weight_decay": weight_decay * is_matrix}
        | ({"lr": mhc_lr} if is_mhc else {})
        for (is_mhc, is_matrix), weights in sorted(groups.items())
    ]
