"""The main operators once, and then a whole model, beside plain PyTorch."""

from hyperfuse._cli.bench.attention_cases import Attention
from hyperfuse._cli.bench.measure import measure_case
from hyperfuse._cli.bench.mhc_cases import Mhc
from hyperfuse._cli.demo_model import train_both
from hyperfuse._cli.info import describe, print_info
from hyperfuse._torch.library import default_device


def run_demo() -> bool:
    """Returns whether every result was right."""
    print_info()
    device = default_device()
    on_gpu = device.type == "cuda"
    print(f"\nRunning in bf16 on {describe(device)}.")
    print("The error is the largest against float64, as a share of the largest result.\n")
    tokens = (16, 512, 8192) if on_gpu else (16, 512)
    work = [
        *(Mhc(name, count) for name in ("pre", "post") for count in tokens),
        Attention(64, tokens=32768 if on_gpu else 2048, longest=2048 if on_gpu else 512),
    ]
    print(f"{'work':<44}{'error':>9}{'hyperfuse':>14}{'PyTorch':>14}{'speed-up':>10}")
    right = True
    for case in work:
        ours, eager = measure_case(case, device, ["hyperfuse", "eager"])
        if ours.microseconds is None or eager.microseconds is None:
            print(f"{case.name:<44}hyperfuse: {ours.status}; PyTorch: {eager.status}")
            right = False
            continue
        print(
            f"{case.name:<44}{ours.error:>9.1e}{ours.microseconds:>11.1f} us"
            f"{eager.microseconds:>11.1f} us{eager.microseconds / ours.microseconds:>9.2f}x",
            flush=True,
        )
    return train_both(device) and right
