"""The position and time encoder in front of a ranking model's layers."""

from functools import partial

from torch import Tensor

from hyperfuse._torch.autograd import call_backward, refuse_backward, register_gradients
from hyperfuse._torch.checked import checked
from hyperfuse._torch.operator import Named, Operator
from hyperfuse.hstu._norm import draw_seed, number_of

TIME_BUCKETS = ("sqrt", "log")  # In the order of the C++ enum.


@checked
def encode_positions(
    x: Tensor,
    seq_offsets: Tensor,
    position_weights: Tensor,
    *,
    alpha: float = 1.0,
    num_targets: Tensor | None = None,
    contextual_seq_len: int = 0,
    interleave_targets: bool = False,
    time_weights: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_times: Tensor | None = None,
    time_unit: float = 60.0,
    time_bucket: str = "sqrt",
    start: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """Returns `dropout(alpha x + position_weights[position] + time_weights[bucket])` for each row.

    With `time_weights`, positions count back from the history's end, and otherwise forward from its
    start. All targets share one position. An argument of the other form is an error.

    Args:
        x: `[total, dim]`, with `dim` up to 4096.
        seq_offsets: `[B + 1]`, where the sequences start.
        position_weights: `[P, dim]`.
        alpha: Multiplies `x`.
        num_targets: `[B]`, the number of targets at each sequence's end.
        contextual_seq_len: With times, this many first rows have positions of their own.
        interleave_targets: Whether each target has two rows.
        time_weights: `[K + 1, dim]`, which needs `timestamps`.
        timestamps: `[total]`, as integers, float32 or float64. Their differences are exact, and are
            then rounded to float32.
        query_times: `[B]`, from which the gaps are measured. By default each sequence's last time.
        time_unit: The unit in which a gap is measured.
        time_bucket: A row's bucket is the "sqrt" or the "log" of its gap.
        start: `[B]`, each sequence's first position, such as its cached length. Only the form
            without times has it, and only that form suits a cache.
        dropout, seed: As in `hstu.gated_norm`.
    """
    return encode_positions_op.call(
        x=x,
        seq_offsets=seq_offsets,
        position_weights=position_weights,
        alpha=alpha,
        num_targets=num_targets,
        contextual_seq_len=contextual_seq_len,
        interleave_targets=interleave_targets,
        time_weights=time_weights,
        timestamps=timestamps,
        query_times=query_times,
        time_unit=time_unit,
        time_bucket=number_of("time_bucket", time_bucket, TIME_BUCKETS),
        start=start,
        dropout=dropout,
        seed=draw_seed(dropout, x) if seed is None else seed,
    )["out"]


def _gradient_shapes(grad_out: Tensor, **arguments: Tensor) -> Named:
    tables = (f"{name}_weights" for name in ("position", "time") if arguments[f"wants_{name}"])
    shapes = {f"grad_{name}": arguments[name].new_empty(arguments[name].shape) for name in tables}
    return shapes | {"grad_x": grad_out.new_empty(grad_out.shape)}


def _gradients(backward: Operator, grads: Named, wanted: set[str], kept: Named) -> Named:
    del kept["x"]
    kept |= {f"wants_{name}": f"{name}_weights" in wanted for name in ("position", "time")}
    return call_backward(backward, kept | {"grad_out": grads["out"]})


encode_positions_op = Operator("hstu_encode_positions").register(
    lambda x, **_: {"out": x.new_empty(x.shape)}
)
_backward_op = Operator("hstu_encode_positions_backward").register(_gradient_shapes)
refuse_backward(_backward_op, "the gradient of hstu.encode_positions")
for _forms in (
    (encode_positions_op, _backward_op),
    (encode_positions_op.dynamic, _backward_op.dynamic),
):
    if _forms[0] is not None and _forms[1] is not None:
        register_gradients(_forms[0], partial(_gradients, _forms[1]), shape_only=["x"])
