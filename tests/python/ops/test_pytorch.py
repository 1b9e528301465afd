"""The operators as citizens of PyTorch."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from helpers import BF16, FP32, assert_same_bits, gradients, largest
from hyperfuse import hstu, mhc
from hyperfuse._cli.samples import Sampler


def block(x, fn, scale, base, offsets, max_seq_len):
    """Both families, each operator reading what the one before wrote."""
    y, post, comb = mhc.pre(x, fn, scale, base)
    heads = y.unflatten(-1, (-1, 64))
    h = hstu.attention(heads, heads, heads, offsets, max_seq_len, alpha=0.05)
    return mhc.post(h.flatten(1), x, post, comb)


def block_inputs(sampler, tokens, dtype=BF16):
    d = 4096 if sampler.device.type == "cuda" else 128
    offsets = torch.tensor([0, tokens // 3, tokens], device=sampler.device)
    return [*sampler.mhc_inputs("pre", tokens, 4, d, dtype), offsets, tokens]


def mhc_model(x, fn, scale, base, norm_weight):
    """Every mHC operator that has weights, and the others between them."""
    weights = (fn, scale, base)
    y, post, comb = mhc.pre(x, *weights)
    x, y, post, comb = mhc.post_pre(y, x, post, comb, *weights, out_norm_weight=norm_weight)
    x, y, post, comb, gate = mhc.post_pre_shifted(y, x, post, comb, post, *weights)
    x = mhc.post(y, x, post, mhc.sinkhorn(comb))
    h = mhc.head(x, fn[:4], scale[:1], base[:4])
    return mhc.distribute(h, gate), mhc.broadcast(mhc.collapse(x, gate)[None], scale)


def mhc_model_inputs(sampler, tokens):
    return [*sampler.mhc_inputs("pre", tokens, 4, 64, BF16), sampler.normal(64, dtype=BF16)]


def trained(model, inputs):
    """The results and the gradients."""
    results = tuple(result.detach().clone() for result in mhc_model(*inputs))
    return results + gradients(model, inputs, results)


@pytest.mark.large
@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_compiled_training(best_sampler, options):
    torch.compiler.reset()
    compiled = torch.compile(mhc_model, fullgraph=True, **options)
    for step in range(4):
        inputs = mhc_model_inputs(best_sampler, 9 + step * options.get("dynamic", 0))
        torch.compiler.cudagraph_mark_step_begin()
        # The compiler may add up a tensor's gradients in another order and precision.
        for result, expected in zip(
            trained(compiled, inputs), trained(mhc_model, inputs), strict=True
        ):
            assert largest(result - expected) <= 2**-6 * largest(expected)


def test_checkpointing_and_autocast_keep_the_gradients(sampler):
    inputs = mhc_model_inputs(sampler, 9)
    expected = trained(mhc_model, inputs)
    checkpointed = partial(torch.utils.checkpoint.checkpoint, mhc_model, use_reentrant=False)
    assert_same_bits(trained(checkpointed, inputs), expected)
    with torch.autocast(sampler.device.type, BF16):
        assert_same_bits(trained(mhc_model, inputs), expected)


@pytest.mark.large
def test_compiles_once_for_all_sizes(best_sampler):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens, stance in ((21, "default"), (50, "fail_on_recompile"), (600, "fail_on_recompile")):
        inputs = block_inputs(best_sampler, tokens)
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


def test_a_second_derivative_is_an_error(sampler):
    x, gate = (t.requires_grad_() for t in sampler.mhc_inputs("collapse", 3, 4, 8, FP32))
    (grad,) = torch.autograd.grad(mhc.collapse(x, gate).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no backward"):
        grad.sum().backward()


def test_autocast_does_not_round_mhc(sampler):
    x, *weights = sampler.mhc_inputs("pre", 9, 4, 64, FP32)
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
