"""From the sequences' lengths to where they start."""

from torch import Tensor

from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator


@checked
def lengths_to_offsets(lengths: Tensor) -> Tensor:
    """Returns 0 and then the running sums of the lengths, as `[B + 1]` in their type.

    Args:
        lengths: `[B]`, int32 or int64.
    """
    return lengths_to_offsets_op.call(lengths=lengths)["offsets"]


def _shapes(lengths: Tensor) -> Named:
    if lengths.dim() != 1:
        raise ValueError(f"lengths: expected shape [B], got {list(lengths.shape)}")
    return {"offsets": lengths.new_empty(lengths.shape[0] + 1)}


lengths_to_offsets_op = Operator("jagged_lengths_to_offsets").register(_shapes)
