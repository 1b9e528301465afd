// HSTU: attention with SiLU in place of softmax, over sequences packed end to end. docs/hstu.md
// has the formulas.
//
// Every function throws std::invalid_argument for a wrong argument before it writes anything.
// `workspace_bytes` reads only the inputs' descriptions, so the outputs may be set after it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::hstu {

// Offsets and counts are int32 or int64.
struct AttentionArgs {
  Input q = {};            // [total, H, Dqk]; fewer rows with `q_offsets`
  Input k = {};            // [total, H, Dqk]
  Input v = {};            // [total, H, Dv]
  Input seq_offsets = {};  // [B + 1]
  Output out = {};         // [rows of q, H, Dv]
  std::int64_t max_seq_len = 0;
  double alpha = 1.0;
  std::optional<double> scale = std::nullopt;  // By default 1 / max_seq_len.
  bool causal = true;
  // In place of `scale`: float32, one value or one for each row of q.
  std::optional<Input> scale_tensor = std::nullopt;
  std::optional<Input> num_targets = std::nullopt;  // [B]
  std::int64_t max_attn_len = 0;
  std::int64_t min_full_attn_seq_len = 0;
  std::int64_t contextual_seq_len = 0;
  std::optional<Input> q_offsets = std::nullopt;    // [B + 1]
  std::optional<Input> seq_lengths = std::nullopt;  // [B]
  std::optional<Input> bias = std::nullopt;         // [B or 1, H or 1, max_seq_len, max_seq_len]
  std::optional<Input> mask = std::nullopt;         // The same; may be boolean.
};

// Each gradient has the shape and type of what it belongs to.
struct AttentionBackwardArgs {
  AttentionArgs forward = {};  // Its `out` is not used.
  Input grad_out = {};
  Output grad_q = {};
  Output grad_k = {};
  Output grad_v = {};
  std::optional<Output> grad_bias = std::nullopt;  // Leaving it out saves a pass.
};

// out[i] = scale * sum over visible j of mask[i, j] silu(alpha q[i].k[j] + bias[i, j]) v[j]
void attention(const AttentionArgs& args, const Context& context);
std::size_t workspace_bytes(const AttentionArgs& args);

void attention_backward(const AttentionBackwardArgs& args, const Context& context);
std::size_t workspace_bytes(const AttentionBackwardArgs& args);

}  // namespace hyperfuse::hstu
