"""Puts our code in the host's research models and in its ranking modules."""

from contextlib import suppress

from hyperfuse.integrations._hosts import warn_once
from hyperfuse.integrations._patches import Override, Patches
from hyperfuse.integrations.generative_recommenders import (
    _encoder,
    _evaluation,
    _loss,
    _positions,
    _ranking,
)
from hyperfuse.integrations.generative_recommenders._host import PACKAGE, research, with_stand_ins

_patches = Patches(PACKAGE)
provide_fbgemm = _patches.provide_fbgemm


def patch() -> None:
    """Makes the paper's models, their loss and evaluation, and the ranking modules use hyperfuse.

    It changes the classes, so it holds for models built before and after it, in this process.
    Parameters, `state_dict`s and the negatives that a seed draws stay the host's.
    """
    unpatch()
    overrides = _research_overrides()
    try:
        with with_stand_ins():
            overrides += _ranking.overrides()
    except Exception as error:  # Its Triton code fails in many ways, and the paper's needs none.
        warn_once("generative-recommenders", f"its ranking modules do not load ({error!r})")
    _patches.apply(overrides)
    provide_fbgemm()


def unpatch() -> None:
    """Undoes `patch`."""
    _patches.undo()


def _research_overrides() -> list[Override]:
    loss = research("modeling.sequential.losses.sampled_softmax").SampledSoftmaxLoss
    inputs = research("modeling.sequential.input_features_preprocessors")
    overrides: list[Override] = [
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
        overrides.append(
            (research("data.eval"), "eval_metrics_v2_from_tensors", _evaluation.metrics)
        )
    return overrides
