"""How Meta's `STULayer` corresponds to `HSTULayer`."""

from typing import Any

# Where Meta's STULayer differs from the paper's.
STU_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("time_bias", "position_bias", "output_bias"), False),
    **dict.fromkeys(("silu_on_u_only", "uvqk_bias", "affine_norms", "concat_output"), True),
}

# From the names in Meta's STULayer to ours. Its matrices are ours transposed.
STU_NAMES = {
    "_input_norm_weight": "input_norm.weight",
    "_input_norm_bias": "input_norm.bias",
    "_uvqk_weight": "uvqk.weight",
    "_uvqk_beta": "uvqk.bias",
    "_output_norm_weight": "output_norm.weight",
    "_output_norm_bias": "output_norm.bias",
    "_output_weight": "output.weight",
}


def stu_arguments(layer: Any) -> dict[str, Any]:
    """Returns the arguments of the `HSTULayer` that computes the same."""
    if not hasattr(layer, "_uvqk_weight"):
        raise ValueError(f"layer: expected a STULayer, got {type(layer).__name__}")
    # These three are TorchEasyRec's.
    if any(windows := [getattr(layer, name, 0) for name in ("_sla_k1", "_sla_k2")]):
        raise ValueError(
            f"layer: expected one without semi-local attention, got sla_k1, sla_k2 = {windows}. "
            "Keep that layer, and give it hyperfuse.integrations.generative_recommenders.hstu_mha"
        )
    divisor = getattr(layer, "_scaling_seqlen", -1)
    return STU_OPTIONS | {
        "scale": None if divisor == -1 else 1 / divisor,
        "dim": layer._embedding_dim,
        "heads": layer._num_heads,
        "qk_dim": layer._attention_dim,
        "v_dim": layer._hidden_dim,
        "alpha": layer._attn_alpha,
        "dropout": layer._output_dropout_ratio,
        "causal": layer._causal,
        "max_attn_len": layer._max_attn_len,
        "contextual_seq_len": layer._contextual_seq_len,
        "group_norm": layer._use_group_norm,
        "target_aware": layer._target_aware,
        "device": layer._uvqk_weight.device,
        "dtype": layer._uvqk_weight.dtype,
    }
