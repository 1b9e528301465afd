// What each back end offers to the dispatch. Each function queues its work on the call, and has at
// least one head, one row of q and one of k.
#pragma once

#include "core/call.hpp"
#include "hstu/params.hpp"

namespace hyperfuse::hstu {

namespace reference {
void forward(const AttentionParams& problem, Call& call);
void backward(const AttentionParams& problem, Call& call);
// Stores the new rows in pages, for every CPU back end. Their `forward` reads pages too.
void append(const AttentionParams& problem, Call& call);
}  // namespace reference

// avx2, avx512 and neon.
namespace cpu {
void forward(const AttentionParams& problem, Call& call);
// Every gradient except that of a dense bias.
void backward(const AttentionParams& problem, Call& call);
void bias_backward(const AttentionParams& problem, Call& call);
}  // namespace cpu

struct GpuAttentionParams;

namespace sm80 {
void forward(const GpuAttentionParams& problem, Call& call);
// The gradients of q, k and v.
void backward(const GpuAttentionParams& problem, Call& call);
// Serves sm90 too.
void bias_backward(const GpuAttentionParams& problem, Call& call);
// With the append.
void attend_paged(const AttentionParams& problem, Call& call);
}  // namespace sm80

// For 16-bit types.
namespace sm90 {
// The forward, or the gradients of q, k and v.
void attend(GpuAttentionParams problem, Call& call);
void attend_paged(const AttentionParams& problem, Call& call);
}  // namespace sm90

}  // namespace hyperfuse::hstu
