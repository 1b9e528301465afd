"""Checks of the layers' sizes, worded as the operators' are."""

import torch

Device = torch.device | str | int | None


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    if not isinstance(value, int) or value < least or (most is not None and value > most):
        expected = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name}: expected an integer {expected}, got {value!r}")
