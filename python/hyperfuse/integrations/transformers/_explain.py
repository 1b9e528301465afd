"""Says which steps of a model from transformers are fused, and why the others are not."""

from typing import Any, NamedTuple

from torch import nn

from hyperfuse.integrations._patched_class import forward_of
from hyperfuse.integrations.transformers import _added_forwards, _forwards
from hyperfuse.integrations.transformers._layer_loop import layers_of, why_not_deferred


class Fusion(NamedTuple):
    """Whether a connection's `pre` takes in a step: the "post" before it, or the "norm" after."""

    connection: str
    step: str
    reason: str  # Why not, or "" if it does.

    def __str__(self) -> str:
        outcome = f"runs apart, since {self.reason}" if self.reason else "is fused"
        return f"{self.connection}: the {self.step} {outcome}"


def explain(model: nn.Module) -> list[Fusion]:
    """Lists what the model's next call would fuse, given its present mode, hooks and wrappers.

    Args:
        model: One that has been through `patch` or `add_hyper_connections`. It is not run.

    Returns:
        An entry for each step, with its `connection`, the `step` ("post" or "norm"), and a `reason`
        if that step runs apart.
    """
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    layers = [(path, each) for path, each in modules if "attn_hc" in each._modules]
    if not layers:
        raise ValueError(f"model: expected one whose layers have mHC, got {type(model).__name__}")
    # For each layer that follows another, why that one keeps its `post`.
    before = {id(layer): "the model's loop is not ours" for _, layer in layers[1:]}
    for module in model.modules():
        if forward_of(module) in (_forwards.run_model, _added_forwards.run_model):
            before.update(
                zip(map(id, layers_of(module)[1:]), why_not_deferred(module, {}), strict=True)
            )
    fusions = []
    for path, layer in layers:
        for name, norm, handed in (
            ("attn_hc", "input_layernorm", before.get(id(layer))),
            ("ffn_hc", "post_attention_layernorm", ""),
        ):
            why_not_post, why_not_norm = _reasons(layer, name, norm)
            connection = f"{path}.{name}".removeprefix(".")
            if handed is not None:
                fusions.append(Fusion(connection, "post", why_not_post or handed))
            fusions.append(Fusion(connection, "norm", why_not_norm))
    return fusions


def _reasons(layer: Any, connection_name: str, norm_name: str) -> tuple[str, str]:
    if forward_of(layer) is None:
        return ("the layer is not patched",) * 2
    connection, norm = getattr(layer, connection_name), getattr(layer, norm_name)
    if forward_of(layer) is _added_forwards.run_layer:
        return "", _added_forwards.why_not_norm(layer, norm)
    return _forwards.why_not_post(connection), _forwards.why_not_norm(connection, norm)
