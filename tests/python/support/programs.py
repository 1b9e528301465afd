"""Runs Python programs as a user would."""

import subprocess
import sys


def run_program(*arguments, ranks=0, **options):
    """With `ranks`, under torchrun."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    line = [sys.executable, *(launcher if ranks else []), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, timeout=900, **options)
