"""Runs the calls and prints the report."""

import math
import os
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import hyperfuse
from hyperfuse._cli.check.calls import Call, all_calls
from hyperfuse._cli.info import chosen_device, describe, print_info
from hyperfuse._cli.samples import Sampler, as_tuple, in_float64

# One rounding, as a share of the largest result.
_ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2e-5}
_TIMES_PYTORCH = 3


def run_check(device_kind: str | None) -> bool:
    """Returns whether every result was right."""
    device = chosen_device(device_kind)
    _print_machine(device)
    start, count, failures = time.monotonic(), 0, []
    print(f"\n{'call':<56}{'type':<10}{'error':>6}  result, kernels")
    for dtype in _ROUNDING:
        for call in all_calls(Sampler(device), dtype):
            type_name, count = str(dtype).removeprefix("torch."), count + 1
            print(f"{call.name:<56}{type_name:<10}", end="", flush=True)
            try:
                share, where, kernels = _compare(call, dtype)
            except Exception as error:
                print(f"{'':>6}  FAILED: {type(error).__name__}: {error}")
                failures.append(f"{call.name} in {type_name}")
                # A kernel's fault leaves the GPU unusable in this process.
                if isinstance(error, torch.AcceleratorError):
                    print("\nThe GPU has failed, so the other calls cannot run.")
                    return False
                continue
            print(f"{share:>6.2f}  {'ok' if share <= 1 else f'WRONG {where}'}, {kernels}")
            failures += [] if share <= 1 else [f"{call.name} in {type_name}"]
    print(
        f"\n{count - len(failures)} of {count} calls are right ({time.monotonic() - start:.0f} s)."
    )
    if failures:
        print("Please report these, with all of the text above:", *failures, sep="\n  ")
    return not failures


def _print_machine(device: torch.device) -> None:
    print_info()
    print(f"Python {platform.python_version()}, {platform.platform()}")
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        print(
            f"compute capability {gpu.major}.{gpu.minor}, {gpu.multi_processor_count} "
            f"multiprocessors, {gpu.total_memory >> 20} MiB, torch's CUDA {torch.version.cuda}"
        )
    for name in sorted(os.environ):
        if name.startswith("HYPERFUSE_"):
            print(f"{name}={os.environ[name]}")
    print(f"\nChecking results and gradients on {describe(device)}.")
    print(
        f"The error is against float64. It is a share of what is allowed: {_TIMES_PYTORCH} times "
        "plain PyTorch's error, and one rounding."
    )


def _compare(call: Call, dtype: torch.dtype) -> tuple[float, str, str]:
    """Returns the largest share of an allowed error, where that is, and the kernels that ran."""
    ours: dict[str, Tensor] = {}
    choices = hyperfuse.explain(lambda: ours.update(_outcomes(call, call.ours, call.inputs)))
    hyperfuse.check()
    plain = _outcomes(call, call.formula, call.inputs)
    truths = _outcomes(call, call.formula, in_float64(call.inputs))
    share, where = max(
        (_share_of_allowed(ours[name], plain[name], truth, dtype), name)
        for name, truth in truths.items()
    )
    kernels = dict.fromkeys(f"{each.backend} {each.kernel}" for each in choices if each.kernel)
    return share, where, "; ".join(kernels)


def _outcomes(
    call: Call, function: Callable[..., Any], inputs: Sequence[Tensor]
) -> dict[str, Tensor]:
    leaves = [
        each.detach().requires_grad_(call.has_gradients and each.is_floating_point())
        for each in inputs
    ]
    results = as_tuple(function(*leaves))
    found = {f"result {index}": each.detach() for index, each in enumerate(results)}
    if not call.has_gradients:
        return found
    sampler = Sampler(leaves[0].device, 1)
    outputs = [each for each in results if each.requires_grad]
    # These values are exact in every type.
    grads = [sampler.normal(*each.shape).mul(16).round().div(16).to(each.dtype) for each in outputs]
    wanted = {f"gradient {index}": each for index, each in enumerate(leaves) if each.requires_grad}
    gradients = torch.autograd.grad(outputs, [*wanted.values()], grads)
    return found | dict(zip(wanted, gradients, strict=True))


def _share_of_allowed(result: Tensor, plain: Tensor, truth: Tensor, dtype: torch.dtype) -> float:
    if result.shape != truth.shape:
        return math.inf
    if not truth.is_floating_point():
        return 0 if torch.equal(result.long(), truth.long()) else math.inf
    error, of_plain = (float((each - truth).abs().max()) for each in (result, plain))
    allowed = _TIMES_PYTORCH * of_plain + _ROUNDING[dtype] * float(truth.abs().max())
    return error / allowed if math.isfinite(error + allowed) else math.inf
