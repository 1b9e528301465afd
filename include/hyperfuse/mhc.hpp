// Manifold-constrained hyper-connections: n residual streams of width d a token. docs/mhc.md has
// the formulas. Below, `...` is any number of leading dimensions and M = (2 + n) n.
//
// Every function throws std::invalid_argument for a wrong argument before it writes anything.
// `workspace_bytes` reads only the inputs' descriptions, so the outputs may be set after it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::mhc {

// The type of `post` and `comb` for streams of type `x`.
constexpr DType coefficient_dtype(DType x) {
  return x == DType::float64 ? DType::float64 : DType::float32;
}

struct PreArgs {
  Input x = {};      // [..., n, d]
  Input fn = {};     // [M, n d]
  Input scale = {};  // [3]
  Input base = {};   // [M]
  Output y = {};     // [..., d], of x's type
  Output post = {};  // [..., n]
  Output comb = {};  // [..., n, n]
  std::int64_t sinkhorn_iters = 20;
  double eps = 1e-6;
  double norm_eps = 1e-6;
  double post_mult = 2.0;
};

// Collapses the streams into a sublayer's input, and computes the coefficients for `post`.
void pre(const PreArgs& args, const Context& context);
std::size_t workspace_bytes(const PreArgs& args);

struct PostArgs {
  Input h = {};       // [..., d], of x's type
  Input x = {};       // [..., n, d]
  Input post = {};    // [..., n]
  Input comb = {};    // [..., n, n]
  Output x_new = {};  // as x
};

// x_new[j] = post[j] h + sum over i of comb[i, j] x[i]
void post(const PostArgs& args, const Context& context);
std::size_t workspace_bytes(const PostArgs& args);

}  // namespace hyperfuse::mhc
