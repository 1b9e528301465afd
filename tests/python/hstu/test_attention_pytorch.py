"""Training with HSTU attention under PyTorch's compiler, graphs and checks."""

from functools import partial

import pytest
import torch

from attention_helpers import sample_call
from helpers import BF16, FP32, assert_same_bits
from hyperfuse import hstu
from hyperfuse._cli.samples import Sampler


def with_every_option(sampler, lengths):
    count = len(lengths)
    return sample_call(
        sampler, lengths, 2, (32, 16), BF16, queries=[length // 2 for length in lengths], spare=3,
        targets=[2] * count, bias=(count, 1, FP32), mask=(1, 2, torch.bool), scale="rows",
        max_attn_len=9, min_full_attn_seq_len=4, contextual_seq_len=3,
        buckets=128, positions=11, query_clock=True,
    )  # fmt: skip


@pytest.mark.large
def test_training_compiles_once_for_all_sizes(best_sampler):
    torch.compiler.reset()
    compiled = torch.compile(hstu.attention, fullgraph=True, dynamic=True)
    stances = "default", "fail_on_recompile", "fail_on_recompile"
    batches = [21, 8, 30, 40, 17], [50, 7, 9], [150, 31, 12, 77]
    for lengths, stance in zip(batches, stances, strict=True):
        call = with_every_option(best_sampler, lengths)
        with torch.compiler.set_stance(stance):
            assert_same_bits(call.run(compiled), call.run())


def test_checkpointing_keeps_the_gradients(sampler):
    call = with_every_option(sampler, [40, 9])
    checkpointed = partial(torch.utils.checkpoint.checkpoint, hstu.attention, use_reentrant=False)
    assert_same_bits(call.run(checkpointed), call.run())


def test_autocast_gives_gradients_in_the_inputs_type(sampler):
    call = sample_call(sampler, [40, 9], 2, (32, 32), BF16)
    expected = call.run()
    wide = call.replaced(**{name: call.arguments[name].float() for name in "qkv"})
    with torch.autocast(sampler.device.type, BF16):
        assert_same_bits(wide.run(), (expected[0], *(grad.float() for grad in expected[1:])))


def test_a_second_derivative_is_an_error(sampler):
    q, k, v, offsets = sampler.attention_inputs([5], 2, 8, 8, FP32)
    out = hstu.attention(q.requires_grad_(), k, v, offsets, 5)
    (grad,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no backward"):
        grad.sum().backward()


@pytest.mark.large
def test_a_cuda_graph_of_training_replays_with_other_offsets(gpu):
    call = with_every_option(Sampler(gpu), [2100, 40, 300])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    for seed, lengths in enumerate(([40, 300, 2100], [170, 2100, 170]), 1):
        fresh = with_every_option(Sampler(gpu, seed), lengths)
        call.grad_out.copy_(fresh.grad_out)
        for name, value in fresh.arguments.items():
            if torch.is_tensor(value):
                call.arguments[name].copy_(value)
        graph.replay()
        assert_same_bits(results, fresh.run())
