"""Records the kernels that a test's eager calls get, and checks those of Hopper."""

from collections import Counter

import torch

from hyperfuse._torch.library import ops
from hyperfuse._torch.operator import operators


def has_sm90_kernel(operator, arguments):
    """What docs/kernels.md promises."""
    if operator.startswith(("hstu_attention", "hstu_paged_attention")):
        q, k = arguments["q"], arguments["k"]
        offsets = arguments.get("seq_offsets", arguments.get("q_offsets"))
        is_empty = not q.numel() or not k.numel() or len(offsets) == 1
        return q.is_cuda and q.itemsize == 2 and not is_empty
    if operator in ("mhc_pre", "mhc_pre_inference", "mhc_head", "mhc_head_norm"):
        x = arguments["x"]
        n, d = x.shape[-2:]
        suits = x.is_cuda and n == 4 and d in range(72, 16384 // x.itemsize + 1, 8)
        return suits and x.numel() >= 640 * 4 * 4096
    if operator in ("mhc_pre_backward", "mhc_head_backward") or operator.endswith(
        ("head_norm_backward", "collapse_norm_backward")
    ):
        x = arguments["x"]
        n, d = x.shape[-2:]
        return x.is_cuda and x.itemsize == 2 and n == 4 and d in range(8, 8193, 8) and x.numel()
    return False


class KernelLog:
    def __init__(self, monkeypatch):
        self.counts = Counter()  # By "<back end> <kernel>".
        self.expects_sm90 = lambda: False
        for operator in operators.values():
            monkeypatch.setattr(operator, "call", self._recording(operator))

    def _recording(self, operator):
        call = operator.call

        def call_and_record(*values, **arguments):
            if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
                return call(*values, **arguments)
            ops.take_last_kernel()
            results = call(*values, **arguments)
            for line in ops.take_last_kernel().splitlines():
                backend, kernel, reason = line.split("\t")
                self.counts[f"{backend} {kernel}"] += 1
                if self.expects_sm90() and has_sm90_kernel(operator.name, arguments):
                    assert backend == "sm90" or "no room" in reason, f"{kernel}: {reason}"
            return results

        return call_and_record

    def names(self, backend):
        prefix = f"{backend} "
        found = {name.removeprefix(prefix) for name in self.counts if name.startswith(prefix)}
        return found | {name.removesuffix(" + short") for name in found}
