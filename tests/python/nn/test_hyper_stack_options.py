"""The streams' type, keywords for single sublayers, a foreign norm, and the optimiser's groups."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from helpers import BF16, FP32
from hyperfuse.nn import HyperConnection, HyperStack, parameter_groups

D = 16


class Scaled(nn.Module):
    def forward(self, y, factor=1.0, shift=0.0):
        self.dtype = y.dtype
        return factor * y + shift


@pytest.mark.parametrize("checkpoint_every", [0, 1])
def test_each_sublayer_gets_its_own_keywords(checkpoint_every):
    stack = HyperStack(
        [Scaled(), nn.Identity(), Scaled()], D, init="identity", checkpoint_every=checkpoint_every
    )
    x = torch.randn(3, D, requires_grad=True)
    own = [{"factor": 2.0}, {}, {"shift": 5.0}]
    for model in (stack, torch.compile(stack, backend="eager", fullgraph=True))[
        : 2 - checkpoint_every
    ]:
        assert_close(model(x, sublayer_kwargs=own), 12 * x + 5, atol=1e-3, rtol=1e-4)


def test_a_sublayer_s_own_keyword_wins():
    stack = HyperStack([Scaled(), Scaled()], D, init="identity")
    out = stack(torch.ones(D), factor=2.0, sublayer_kwargs=({}, {"factor": 4.0}))
    assert_close(out, torch.full((D,), 15.0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("own", [[{}], [{}, None], {"factor": 1}, "ab"], ids=repr)
def test_wrong_keywords_are_refused(own):
    with pytest.raises(ValueError, match="sublayer_kwargs: expected a list of 2 dictionaries"):
        HyperStack([Scaled(), Scaled()], D)(torch.ones(D), sublayer_kwargs=own)


def test_a_traced_stack_refuses_them():
    traced = torch.fx.symbolic_trace(HyperStack([nn.Tanh()], D, stream_dtype=BF16))
    assert traced(torch.ones(D)).dtype == FP32
    with pytest.raises(ValueError, match="kwargs: expected none"):
        traced(torch.ones(D), sublayer_kwargs=[{}])


@pytest.mark.parametrize(
    ("given", "streams", "autocast", "of_y"),
    [
        (FP32, BF16, True, BF16),
        (FP32, BF16, False, FP32),
        (BF16, FP32, False, BF16),
        (FP32, None, True, FP32),
    ],
)
def test_the_streams_type(given, streams, autocast, of_y):
    stack, seen = HyperStack([Scaled(), Scaled()], D, stream_dtype=streams, init="identity"), []
    stack.connections[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    x = torch.randn(3, D, dtype=given)
    with torch.autocast("cpu", enabled=autocast):
        assert_close(stack(x), 4 * x, rtol=2e-2, atol=0)
    assert (seen, stack.sublayers[1].dtype) == ([streams or given], of_y)


def test_fp32_streams_keep_what_bf16_would_round_away():
    x, sublayers = torch.ones(D, dtype=BF16), [Scaled() for _ in range(8)]
    outs = [
        HyperStack(sublayers, D, init="identity", stream_dtype=kind)(x, factor=0.0, shift=2.0**-9)
        for kind in (None, FP32)
    ]
    assert [float(each[0].detach()) for each in outs] == [1, 1 + 2**-6]


def test_another_type_is_refused():
    with pytest.raises(ValueError, match=r"stream_dtype: expected .* got torch\.int32"):
        HyperStack([Scaled()], D, stream_dtype=torch.int32)


def test_a_connection_takes_another_module_s_norm():
    connection, norm, x = (
        HyperConnection(D, out_norm_eps=0.1),
        nn.RMSNorm(D, 0.1),
        torch.randn(3, 4, D),
    )
    nn.init.normal_(norm.weight)
    assert_close(connection(x, out_norm_weight=norm.weight)[0], norm(connection(x)[0]))
    with pytest.raises(ValueError, match="out_norm_weight: expected none"):
        HyperConnection(D, out_norm=True)(x, out_norm_weight=norm.weight)


def test_parameter_groups():
    stack = HyperStack([nn.Linear(D, D)], D, out_norm=True)
    stack.head.requires_grad_(False)
    optimizer = torch.optim.AdamW(parameter_groups(stack, weight_decay=0.1, mhc_lr=0.5), lr=0.25)
    names = {weight: name.rpartition(".")[2] for name, weight in stack.named_parameters()}
    found = [
        (names[weight], group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for weight in group["params"]
    ]
    assert sorted(found) == [
        ("base", 0.5, 0),
        ("bias", 0.25, 0),
        ("fn", 0.5, 0.1),
        ("out_norm_weight", 0.25, 0),
        ("scale", 0.5, 0),
        ("weight", 0.25, 0.1),
    ]
    with pytest.raises(ValueError, match="mhc_lr: expected at least 0, got -1"):
        parameter_groups(stack, mhc_lr=-1)
