"""Finds mHC's modules in a model from transformers, and checks that they compute what we do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hyperfuse._torch.private import tree_leaves
from hyperfuse.integrations._patched_class import own_class, set_forward
from hyperfuse.integrations.transformers import _forwards as forwards
from hyperfuse.integrations.transformers._layer_loop import parameters_of

_WIDTH = 8  # Of the stand-ins.
_LAYER_PARTS = {
    "attn_hc",
    "input_layernorm",
    "self_attn",
    "ffn_hc",
    "post_attention_layernorm",
    "mlp",
}


def _has(module: nn.Module, *names: str) -> bool:
    """An adapter's wrapper answers for the module inside it, so the first must be its own."""
    is_own = names[0] in vars(module) or names[0] in module._modules
    return is_own and all(hasattr(module, name) for name in names)


def forward_for(module: nn.Module) -> Callable[..., Any] | None:
    """Returns the function that would replace the module's `forward`, going by its parts."""
    if _has(module, "hc_mult", "input_norm", "hc_eps", "fn", "scale", "base"):
        return forwards.connection_forward
    if _has(module, "hc_mult", "input_norm", "eps", "hc_fn", "hc_scale", "hc_base"):
        return forwards.head_forward
    if forwards.family_of(module):
        return forwards.run_layer
    layers = module._modules.get("layers")
    if _has(module, "hc_head", "config") and isinstance(layers, nn.ModuleList):
        return forwards.run_model if any(map(forwards.family_of, layers)) else None
    return None


class Sublayer(nn.Module):
    def __init__(self, results: int) -> None:
        super().__init__()
        self.results = results
        self.keywords: dict[str, str] = {}  # Those of the last call that `agrees` made up.

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Any:
        self.keywords = {name: value for name, value in kwargs.items() if isinstance(value, str)}
        h = hidden_states.tanh()
        return h if self.results == 1 else (h, *[None] * (self.results - 1))


def _inner(module: nn.Module) -> nn.Module:
    """Returns the module itself, or the one that we patch inside an adapter's wrapper."""
    return next(filter(forward_for, module.modules()), module)


def empty_like(module: nn.Module) -> Any:
    """Returns a module of the same class and settings, with no weights, children or hooks."""
    copy: Any = object.__new__(own_class(module))
    nn.Module.__init__(copy)
    settings = vars(module).items()
    vars(copy).update({k: v for k, v in settings if not k.startswith("_") and not callable(v)})
    copy.training = False
    return copy


def _stand_in(module: Any, draw: Callable[..., Tensor]) -> Any:
    """Returns a module of the same class and settings, with small CPU weights and no hooks."""
    module = _inner(module)
    copy = empty_like(module)
    for name in ("fn", "hc_fn", "scale", "hc_scale", "base", "hc_base", "weight"):
        if isinstance(weight := getattr(module, name, None), Tensor):
            columns = [module.hc_mult * _WIDTH] if name.endswith("fn") else []
            setattr(copy, name, draw(_WIDTH if name == "weight" else len(weight), *columns))
    for name, child in module.named_children():
        if name == "parametrizations":
            continue
        is_foreign = name.endswith("layernorm") and not forwards.is_own_norm(
            child, _inner(module.attn_hc)
        )
        if name == "self_attn":
            is_linear = getattr(module, "block_type", None) == "linear_attention"
            is_deepseek = forwards.family_of(module) == "DeepseekV4DecoderLayer"
            child = Sublayer(1 if is_linear else 2 if is_deepseek else 3)
        else:
            child = Sublayer(1) if name == "mlp" or is_foreign else _stand_in(child, draw)
        copy.add_module(name, child)
    return copy


@torch.no_grad()
def agrees(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Says whether `forward` gives the module's results, and its sublayers the same keywords."""
    if forward is forwards.run_model:
        return True
    is_layer = forward is forwards.run_layer
    if is_layer and module._modules.keys() != _LAYER_PARTS:
        return False
    generator = torch.Generator("cpu").manual_seed(0)
    draw = partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        copy = _stand_in(module, draw)
        connections = [copy.attn_hc, copy.ffn_hc] if is_layer else []
        x = draw(1, 3, (copy.attn_hc if is_layer else copy).hc_mult, _WIDTH)
        names = (*parameters_of(type(copy)), "further") if is_layer else ()
        keywords = {name: name for name in names}
        sublayers = [each for each in copy.children() if isinstance(each, Sublayer)]
        theirs = tree_leaves(copy.forward(x, **keywords))
        given = [each.keywords for each in sublayers]
        for each in connections:
            set_forward(each, forwards.connection_forward)
        ours = tree_leaves(forward(copy, x, **keywords))
    is_passed_on = given == [each.keywords for each in sublayers]
    return (
        is_passed_on
        and len(ours) == len(theirs)
        and all(
            a is b or (a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3))
            for a, b in zip(ours, theirs, strict=True)
        )
    )
