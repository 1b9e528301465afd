"""The formulas in plain PyTorch operators, under the public functions' names.

On float64 inputs they are the truth that tests and benchmarks compare with. On other inputs they
are what a model without this library runs.
"""

from hyperfuse._reference.hstu import *  # noqa: F403
from hyperfuse._reference.hstu_layer import *  # noqa: F403
from hyperfuse._reference.jagged import *  # noqa: F403
from hyperfuse._reference.mhc import *  # noqa: F403
from hyperfuse._reference.retrieval import *  # noqa: F403
