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

struct AttentionArgs {
  Input q = {};            // [total, H, Dqk]
  Input k = {};            // [total, H, Dqk]
  Input v = {};            // [total, H, Dv]
  Input seq_offsets = {};  // [B + 1], int32 or int64
  Output out = {};         // [total, H, Dv]
  std::int64_t max_seq_len = 0;
  double alpha = 1.0;
  std::optional<double> scale = std::nullopt;  // By default 1 / max_seq_len.
  bool causal = true;
};

// out[i] = scale * sum over visible j of silu(alpha q[i].k[j]) v[j]
void attention(const AttentionArgs& args, const Context& context);
std::size_t workspace_bytes(const AttentionArgs& args);

}  // namespace hyperfuse::hstu
