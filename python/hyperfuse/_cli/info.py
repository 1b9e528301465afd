"""What is built, and what this machine runs."""

import platform

import torch

import hyperfuse
from hyperfuse._torch.library import active_backend, built_backends, default_device, why_no_gpu


def chosen_device(device_kind: str | None) -> torch.device:
    """Returns the device for a command's `--device`."""
    device = torch.device(device_kind) if device_kind else default_device()
    if device.type == "cuda" and (reason := why_no_gpu()):
        raise ValueError(f"--device: expected cpu, got cuda (no usable GPU: {reason})")
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def describe(device: torch.device) -> str:
    return f"{device} ({device_name(device)}): back end {active_backend(device)}"


def print_info() -> None:
    print(f"hyperfuse {hyperfuse.__version__}, torch {torch.__version__}")
    print("built back ends:", ", ".join(built_backends()))
    print(describe(torch.device("cpu")))
    if reason := why_no_gpu():
        print(f"no GPU: {reason}")
        return
    for index in range(torch.cuda.device_count()):
        try:
            print(describe(torch.device("cuda", index)))
        except ValueError as error:
            print(error)
