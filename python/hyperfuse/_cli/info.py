"""What is built, and what this machine runs."""

import platform

import torch

import hyperfuse
from hyperfuse._torch.library import active_backend, built_backends, why_no_gpu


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
