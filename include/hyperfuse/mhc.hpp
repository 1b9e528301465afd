// Manifold-constrained hyper-connections: n residual streams of width d a token. docs/mhc.md has
// the formulas. Below, `...` is any number of leading dimensions and M = (2 + n) n.
//
// Tensors with a d axis have x's type. The others are *coefficients*: as outputs they have
// `coefficient_dtype`, and as inputs they may be narrower. A gradient has its tensor's shape.
// A backward's `forward` holds the inputs and settings of the forward call; its outputs are
// ignored.
//
// A `comb` of shape [..., n, 0] stands for the identity.
//
// Every function throws std::invalid_argument for a wrong argument before it writes anything.
// `workspace_bytes` ignores the outputs, so they may be set after it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hyperfuse/backend.hpp"
#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::mhc {

constexpr DType coefficient_dtype(DType x) {
  return x == DType::float64 ? DType::float64 : DType::float32;
}

// The coefficients a token that `pre` and `head` save for their backward. They are opaque.
constexpr int saved_size(int streams) { return ((2 + streams) * streams + 4) / 4 * 4; }

// `pre` collapses the streams into a sublayer's input, and computes the coefficients for `post`.
// With `previous` it is post_pre, and with `shift` it is the shifted form of either.
struct PreArgs {
  // The sublayer before: `post` runs first, in the same pass, and the rest sees x_new.
  struct Previous {
    Input h = {};       // [..., d]
    Input post = {};    // [..., n]
    Input comb = {};    // [..., n, n]
    Output x_new = {};  // [..., n, d]
  };
  // y uses `gate`, and the gate computed here goes to `next_gate`.
  struct Shift {
    Input gate = {};        // [..., n]
    Output next_gate = {};  // [..., n]
  };

  Input x = {};      // [..., n, d]
  Input fn = {};     // [M, n d], coefficients
  Input scale = {};  // [3]
  Input base = {};   // [M]
  Output y = {};     // [..., d]
  Output post = {};  // [..., n]
  Output comb = {};  // [..., n, n]
  std::int64_t sinkhorn_iters = 20;
  double eps = 1e-6;
  double norm_eps = 1e-6;
  double post_mult = 2.0;
  std::optional<Input> out_norm_weight = std::nullopt;  // [d], coefficients
  double out_norm_eps = 1e-6;
  std::optional<Previous> previous = std::nullopt;
  std::optional<Shift> shift = std::nullopt;
  std::optional<Output> saved = std::nullopt;  // [..., saved_size(n)]
  // If false there is no Sinkhorn: M = 2 n, `scale` is [2], and `comb` is [..., n, 0].
  bool mix_streams = true;
  double post_eps = 0.0;             // Added to `post`.
  bool eps_after_softmax = true;     // As in SinkhornArgs.
  bool norm_eps_inside_sqrt = true;  // If false, `norm_eps` is added to the streams' RMS.
};

struct PreBackwardArgs {
  PreArgs forward = {};
  Input saved = {};
  Input grad_y = {};
  Input grad_post = {};
  Input grad_comb = {};
  Output grad_x = {};
  std::optional<Output> grad_fn = std::nullopt;  // Leaving it out can save time.
  Output grad_scale = {};
  Output grad_base = {};
  // With `out_norm_weight`:
  Output grad_out_norm_weight = {};
  // With `previous`:
  std::optional<Input> grad_x_new = std::nullopt;  // Absent means zero.
  Output grad_h = {};
  Output grad_previous_post = {};
  Output grad_previous_comb = {};
  // With `shift`:
  Input grad_next_gate = {};
  Output grad_gate = {};
};

// The gate and y of `pre` alone: the collapse after the last layer.
struct HeadArgs {
  Input x = {};      // [..., n, d]
  Input fn = {};     // [n, n d], coefficients
  Input scale = {};  // [1]
  Input base = {};   // [n]
  Output y = {};     // [..., d]
  double eps = 1e-6;
  double norm_eps = 1e-6;
  std::optional<Output> saved = std::nullopt;  // [..., saved_size(n)]
  // As in PreArgs.
  bool norm_eps_inside_sqrt = true;
  std::optional<Input> out_norm_weight = std::nullopt;
  double out_norm_eps = 1e-6;
};

struct HeadBackwardArgs {
  HeadArgs forward = {};
  Input saved = {};
  Input grad_y = {};
  Output grad_x = {};
  std::optional<Output> grad_fn = std::nullopt;
  Output grad_scale = {};
  Output grad_base = {};
  Output grad_out_norm_weight = {};  // With `out_norm_weight`.
};

// `pre`'s projection alone, with any M up to 128: (fn . x) / sqrt(mean(x^2) + norm_eps)
struct LogitsArgs {
  Input x = {};        // [..., n, d]
  Input fn = {};       // [M, n d], coefficients
  Output logits = {};  // [..., M]
  double norm_eps = 1e-6;
  std::optional<Output> saved = std::nullopt;  // [..., M + 1], opaque
};

struct LogitsBackwardArgs {
  LogitsArgs forward = {};
  Input saved = {};
  Input grad_logits = {};
  Output grad_x = {};
  std::optional<Output> grad_fn = std::nullopt;
};

// x_new[j] = post[j] h + sum over i of comb[i, j] x[i]
struct PostArgs {
  Input h = {};       // [..., d]
  Input x = {};       // [..., n, d]
  Input post = {};    // [..., n]
  Input comb = {};    // [..., n, n]
  Output x_new = {};  // [..., n, d]
};

struct PostBackwardArgs {
  PostArgs forward = {};
  Input grad_x_new = {};
  Output grad_h = {};
  Output grad_x = {};
  Output grad_post = {};
  Output grad_comb = {};
};

// y = sum over i of gate[i] x[i]
struct CollapseArgs {
  Input x = {};     // [..., n, d]
  Input gate = {};  // [..., n]
  Output y = {};    // [..., d]
  // As in PreArgs. Only a call with the norm takes `saved`.
  std::optional<Input> out_norm_weight = std::nullopt;
  double out_norm_eps = 1e-6;
  std::optional<Output> saved = std::nullopt;
};

struct CollapseBackwardArgs {
  CollapseArgs forward = {};
  Input grad_y = {};
  Output grad_x = {};
  Output grad_gate = {};
  // With `out_norm_weight`:
  Input saved = {};
  Output grad_out_norm_weight = {};
};

// out[j] = post[j] h
struct DistributeArgs {
  Input h = {};     // [..., d]
  Input post = {};  // [..., n]
  Output out = {};  // [..., n, d], coefficients
};

struct DistributeBackwardArgs {
  DistributeArgs forward = {};
  Input grad_out = {};
  Output grad_h = {};
  Output grad_post = {};
};

// out[b N + j] = x[b] weights[j]
struct BroadcastArgs {
  Input x = {};        // [B, S, d]
  Input weights = {};  // [N]
  Output out = {};     // [B N, S, d]
};

struct BroadcastBackwardArgs {
  BroadcastArgs forward = {};
  Input grad_out = {};
  Output grad_x = {};
  Output grad_weights = {};
};

struct SinkhornArgs {
  Input logits = {};  // [..., n, n]
  Output comb = {};   // [..., n, n]
  std::int64_t iters = 20;
  double eps = 1e-6;
  bool eps_after_softmax = true;  // If false, `eps` is in the softmax's divisor instead.
};

struct SinkhornBackwardArgs {
  SinkhornArgs forward = {};
  Input grad_comb = {};
  Output grad_logits = {};
};

void pre(const PreArgs& args, const Context& context);
void pre_backward(const PreBackwardArgs& args, const Context& context);
void head(const HeadArgs& args, const Context& context);
void head_backward(const HeadBackwardArgs& args, const Context& context);
void logits(const LogitsArgs& args, const Context& context);
void logits_backward(const LogitsBackwardArgs& args, const Context& context);
void post(const PostArgs& args, const Context& context);
void post_backward(const PostBackwardArgs& args, const Context& context);
void collapse(const CollapseArgs& args, const Context& context);
void collapse_backward(const CollapseBackwardArgs& args, const Context& context);
void distribute(const DistributeArgs& args, const Context& context);
void distribute_backward(const DistributeBackwardArgs& args, const Context& context);
void broadcast(const BroadcastArgs& args, const Context& context);
void broadcast_backward(const BroadcastBackwardArgs& args, const Context& context);
void sinkhorn(const SinkhornArgs& args, const Context& context);
void sinkhorn_backward(const SinkhornBackwardArgs& args, const Context& context);

std::size_t workspace_bytes(const PreArgs& args);
std::size_t workspace_bytes(const PreBackwardArgs& args);
std::size_t workspace_bytes(const HeadArgs& args);
std::size_t workspace_bytes(const HeadBackwardArgs& args);
std::size_t workspace_bytes(const LogitsArgs& args);
std::size_t workspace_bytes(const LogitsBackwardArgs& args);
std::size_t workspace_bytes(const PostArgs& args);
std::size_t workspace_bytes(const PostBackwardArgs& args);
std::size_t workspace_bytes(const CollapseArgs& args);
std::size_t workspace_bytes(const CollapseBackwardArgs& args);
std::size_t workspace_bytes(const DistributeArgs& args);
std::size_t workspace_bytes(const DistributeBackwardArgs& args);
std::size_t workspace_bytes(const BroadcastArgs& args);
std::size_t workspace_bytes(const BroadcastBackwardArgs& args);
std::size_t workspace_bytes(const SinkhornArgs& args);
std::size_t workspace_bytes(const SinkhornBackwardArgs& args);

// Which kernel these arguments get. Like `workspace_bytes`, it runs nothing and ignores the
// outputs.
KernelChoice choose_kernel(const PreArgs& args);
KernelChoice choose_kernel(const PreBackwardArgs& args);
KernelChoice choose_kernel(const HeadArgs& args);
KernelChoice choose_kernel(const HeadBackwardArgs& args);
KernelChoice choose_kernel(const LogitsArgs& args);
KernelChoice choose_kernel(const LogitsBackwardArgs& args);
KernelChoice choose_kernel(const PostArgs& args);
KernelChoice choose_kernel(const PostBackwardArgs& args);
KernelChoice choose_kernel(const CollapseArgs& args);
KernelChoice choose_kernel(const CollapseBackwardArgs& args);
KernelChoice choose_kernel(const DistributeArgs& args);
KernelChoice choose_kernel(const DistributeBackwardArgs& args);
KernelChoice choose_kernel(const BroadcastArgs& args);
KernelChoice choose_kernel(const BroadcastBackwardArgs& args);
KernelChoice choose_kernel(const SinkhornArgs& args);
KernelChoice choose_kernel(const SinkhornBackwardArgs& args);

}  // namespace hyperfuse::mhc
