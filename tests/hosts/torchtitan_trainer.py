"""Under torchrun: trains the DeepSeek-V4 debug model on CPUs, with torchtitan's own Trainer.

Usage: torchtitan_trainer.py <setting> <flag>... It writes its data and run.json here.
"""

import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

STEPS, LENGTH, WORDS = 4, 128, 200


def all_to_all(outputs, inputs, group):
    sizes, joined = [len(each) for each in outputs], torch.cat(outputs)
    given = [len(each) for each in inputs]
    torch.distributed.all_to_all_single(joined, torch.cat(inputs), sizes, given, group=group)
    torch._foreach_copy_(list(outputs), joined.split(sizes))


def widened_addmm(addend, a, b, dtype, *, out, **factors):
    return torch.addmm(addend.to(dtype), a.to(dtype), b.to(dtype), **factors, out=out)


def use_the_cpu():
    """torchtitan expects an accelerator, and reports its memory."""
    utils.device_type, utils.device_module = "cpu", torch.cpu
    utils.get_local_device = lambda: torch.device("cpu")
    torch.cpu.get_device_name = lambda _: "cpu"
    torch.cpu.get_device_properties = lambda _: SimpleNamespace(total_memory=2**34)
    torch.cpu.current_device = lambda: 0
    torch.cpu.memory_stats = lambda _: {}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None
    torch.library.register_kernel("aten::mm.dtype", "cpu", lambda a, b, out: a.to(out) @ b.to(out))
    torch.library.register_kernel("aten::addmm.dtype_out", "cpu", widened_addmm)
    # Gloo cannot exchange lists of uneven tensors, or scale within a reduction.
    torch.distributed.all_to_all = all_to_all
    divide = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = lambda module, factor: (
        divide(module, factor),
        module.set_force_sum_reduction_for_comms(True),
    )


def write_assets():
    """Where the debug recipe looks for its text and its tokenizer."""
    assets, draw = Path("tests/assets"), random.Random(0)
    for name in ("tokenizer", "c4_test"):
        (assets / name).mkdir(parents=True, exist_ok=True)
    words = ["<s>", "</s>", *map(str, range(WORDS))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:2])
    tokenizer.save(str(assets / "tokenizer/tokenizer.json"))
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    (assets / "tokenizer/tokenizer_config.json").write_text(json.dumps(ends))
    texts = ({"text": " ".join(draw.choices(words[2:], k=90))} for _ in range(100))
    (assets / "c4_test/data.json").write_text("\n".join(map(json.dumps, texts)))


def recipe():
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed.activation_remat import DefaultActivationRematConfig
    from torchtitan_recipes.tests.models.deepseek_v4 import deepseek_v4_debugmodel

    setting = sys.argv[1]
    degree = 2 if setting == "tensor parallel" else 1
    parallelism = ParallelismConfig(tensor_parallel_degree=degree, expert_parallel_degree=degree)
    config = deepseek_v4_debugmodel(LENGTH, parallelism=parallelism)
    config.debug.seed = 0
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = STEPS, LENGTH
    config.training.disable_cuda_graphs = True
    if setting != "mixed precision":
        config.training.mixed_precision_param = "float32"
        config.model.local_compile_regions = []
    if setting == "remat":
        config.activation_remat = DefaultActivationRematConfig()
    return config


def train(*flags):
    from torchtitan.config.loader import ConfigLoader

    trainer = ConfigLoader().load(["--module", "__main__", "--config", "recipe", *flags]).build()
    logged = []
    trainer.metrics_processor.log = lambda _, loss, __, norm, **___: logged.append([loss, norm])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        trainer.train()
    trainer.close()
    names = {each.name for each in profiler.events() if each.name.startswith("hyperfuse::")}
    return {"losses and norms": logged, "operators": sorted(names)}


if __name__ == "__main__":
    use_the_cpu()
    torch.distributed.init_process_group("gloo")
    if torch.distributed.get_rank() == 0:
        write_assets()
    torch.distributed.barrier()
    run = train(*sys.argv[2:])
    if torch.distributed.get_rank() == 0:
        Path("run.json").write_text(json.dumps(run))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
