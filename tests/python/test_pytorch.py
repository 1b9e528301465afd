"""The operators as citizens of PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers import BF16, FP32, assert_same_bits
from hyperfuse import hstu, mhc
from hyperfuse._library import ops
from hyperfuse._samples import Sampler


def block(x, fn, scale, base, offsets, max_seq_len):
    """Every operator, each reading what the one before wrote."""
    y, post, comb = mhc.pre(x, fn, scale, base)
    heads = y.unflatten(-1, (-1, 64))
    h = hstu.attention(heads, heads, heads, offsets, max_seq_len, alpha=0.05)
    return mhc.post(h.flatten(1), x, post, comb)


def block_inputs(sampler, tokens, dtype=BF16):
    d = 4096 if sampler.device.type == "cuda" else 128
    offsets = torch.tensor([0, tokens // 3, tokens], device=sampler.device)
    return [*sampler.pre_inputs(tokens, 4, d, dtype), offsets, tokens]


def test_opcheck(sampler):
    calls = {
        ops.mhc_pre: (*sampler.pre_inputs(5, 4, 32, BF16), 20, 1e-6, 1e-6, 2.0),
        ops.mhc_post: sampler.post_inputs(5, 4, 32, BF16),
        ops.hstu_attention: (
            *sampler.attention_inputs([3, 9], 2, 32, 16, BF16),
            9,
            0.5,
            None,
            True,
        ),
    }
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.large
def test_compiles_once_for_all_sizes(sampler):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens, stance in ((21, "default"), (50, "fail_on_recompile"), (600, "fail_on_recompile")):
        inputs = block_inputs(sampler, tokens)
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(*inputs), block(*inputs))


def test_the_same_bits_in_every_autograd_mode(sampler):
    inputs = block_inputs(sampler, 30)
    for tensor in inputs[:4]:
        tensor.requires_grad_()
    training = block(*inputs)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_bits(block(*inputs), training.detach())
    checkpointed = torch.utils.checkpoint.checkpoint(block, *inputs, use_reentrant=False)
    assert_same_bits(checkpointed, training)


def test_a_missing_backward_is_an_error(sampler):
    inputs = block_inputs(sampler, 5)
    inputs[1].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no backward"):
        block(*inputs).sum().backward()


def test_autocast_does_not_round_mhc(sampler):
    x, *weights = sampler.pre_inputs(9, 4, 64, FP32)
    expected = y, post, comb = mhc.pre(x, *weights)
    h = y.to(BF16)
    with torch.autocast(x.device.type, BF16):
        results, x_new = mhc.pre(x, *weights), mhc.post(h, x, post, comb)
    assert_same_bits(results, expected)
    assert_same_bits(x_new, mhc.post(h.float(), x, post, comb))


def test_autocast_narrows_attention(sampler):
    q, k, v, offsets = sampler.attention_inputs([20], 2, 32, 32, FP32)
    with torch.autocast(q.device.type, BF16):
        out = hstu.attention(q, k.to(BF16), v, offsets, 20)
    assert_same_bits(out, hstu.attention(q.to(BF16), k.to(BF16), v.to(BF16), offsets, 20))


def test_meta_tensors():
    inputs = block_inputs(Sampler("cpu"), 5)
    out = block(*(tensor.to("meta") for tensor in inputs[:-1]), 5)
    assert (out.shape, out.dtype, out.device.type) == (inputs[0].shape, BF16, "meta")


@pytest.mark.large
@pytest.mark.parametrize("tokens", [16, 700])
def test_a_cuda_graph_replays_with_other_values(gpu, tokens, monkeypatch):
    monkeypatch.setenv("HYPERFUSE_CHECK", "1")  # It must not synchronise during the capture.
    inputs = block_inputs(Sampler(gpu), tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = block(*inputs)
    for seed in (1, 2):
        fresh = block_inputs(Sampler(gpu, seed), tokens)
        fresh[4] -= torch.tensor([0, seed, seed], device=gpu)
        for tensor, values in zip(inputs[:-1], fresh[:-1], strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_same_bits(out, block(*fresh))


def test_runs_on_the_current_stream(gpu):
    x, *rest = block_inputs(Sampler(gpu), 700)
    expected = block(x, *rest)
    late = torch.zeros_like(x)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        out = block(late.copy_(x), *rest)
    stream.synchronize()
    assert_same_bits(out, expected)


def test_runs_in_a_new_thread(sampler):
    inputs = sampler.attention_inputs([50], 2, 64, 64, BF16)
    expected = hstu.attention(*inputs, 50)
    with ThreadPoolExecutor(1) as thread:
        assert_same_bits(thread.submit(hstu.attention, *inputs, 50).result(), expected)
