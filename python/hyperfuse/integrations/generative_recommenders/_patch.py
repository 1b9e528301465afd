"""Replaces methods and functions of the host's research code, and puts them back."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any

import torch

from hyperfuse.integrations.generative_recommenders import (
    _encoder,
    _evaluation,
    _fbgemm,
    _loss,
    _positions,
)
from hyperfuse.integrations.generative_recommenders._host import RESEARCH, research

# Each owner, name and the host's own value, or None if it had none.
_replaced: list[tuple[Any, str, Any]] = []
_EVALUATE = "eval_metrics_v2_from_tensors"


def patch() -> None:
    """Makes the research code's HSTU, sampled-softmax loss, top-k and evaluation use hyperfuse.

    It changes the classes, so it holds for models built before and after it, in this process.
    Parameters, `state_dict`s and the negatives that a seed draws stay the host's.
    """
    unpatch()
    loss = research("modeling.sequential.losses.sampled_softmax").SampledSoftmaxLoss
    inputs = research("modeling.sequential.input_features_preprocessors")
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (
            research("modeling.sequential.hstu").HSTUJagged,
            "jagged_forward",
            _encoder.jagged_forward,
        ),
        (
            inputs.LearnablePositionalEmbeddingInputFeaturesPreprocessor,
            "forward",
            _positions.forward,
        ),
        (loss, "forward", _loss.forward),
        (loss, "jagged_forward", _loss.jagged_forward),
        (
            research("indexing.candidate_index").CandidateIndex,
            "get_top_k_outputs",
            _evaluation.top_k_outputs,
        ),
    ]
    with suppress(ImportError):  # It needs TensorBoard, which a program that only trains may lack.
        replacements.append((research("data.eval"), _EVALUATE, _evaluation.metrics))
    for owner, name, ours in replacements:
        _replace(owner, name, _with_original(ours, getattr(owner, name)))
    _update_trainer()
    provide_fbgemm()


def provide_fbgemm() -> None:
    """Stands in for FBGEMM's operators, until `unpatch`, unless FBGEMM itself loads."""
    with suppress(ImportError, OSError):
        import_module("fbgemm_gpu")
    for name in _fbgemm.__all__:
        if not hasattr(torch.ops.fbgemm, name):
            _replace(torch.ops.fbgemm, name, getattr(_fbgemm, name))


def unpatch() -> None:
    """Undoes `patch`."""
    while _replaced:
        owner, name, original = _replaced.pop()
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
    _update_trainer()


def _replace(owner: Any, name: str, value: Any) -> None:
    _replaced.append((owner, name, vars(owner).get(name)))
    setattr(owner, name, value)


def _with_original(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Ours takes the host's arguments, and returns NotImplemented to leave the call to the host."""

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs) if _replaced else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    return call


def _update_trainer() -> None:
    """The trainer imports the evaluation by name."""
    if trainer := sys.modules.get(f"{RESEARCH}.trainer.train"):
        setattr(trainer, _EVALUATE, getattr(research("data.eval"), _EVALUATE))
