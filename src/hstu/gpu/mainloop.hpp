// Every attention kernel is a *sweep*. A block owns a tile of rows of one side, the queries or the
// keys, and streams the other side past it. Each side has two operands: (q, grad_out) and (k, v).
//
//   scores   = own[0] streamed[0]^T         weighted += silu(scores) streamed[1]
//   upstream = own[1] streamed[1]^T         gradient += (upstream * silu'(scores)) streamed[0]
//
// For queries `weighted` is out and `gradient` is grad_q; for keys they are grad_v and grad_k. So
// one block sums each result, in one order, with no atomics.
#pragma once

#include <cstdint>

#include "core/call.hpp"
#include "hstu/gpu/scheduler.hpp"
#include "hstu/params.hpp"

namespace hyperfuse::hstu {

// What a sweep computes. grad_k and grad_v are apart if the registers hold only one of them.
enum class Pass : std::uint8_t { out, grad_q, grad_kv, grad_k, grad_v };

HF_HOST_DEVICE constexpr bool owns_keys(Pass pass) {
  return pass != Pass::out && pass != Pass::grad_q;
}
HF_HOST_DEVICE constexpr bool has_weighted(Pass pass) {
  return pass != Pass::grad_q && pass != Pass::grad_k;
}
HF_HOST_DEVICE constexpr bool has_gradient(Pass pass) {
  return pass != Pass::out && pass != Pass::grad_v;
}

// Calls body<kPass>() for each pass of a backward.
template <bool kKeysInOnePass, class Body>
void for_backward_passes(Body body) {
  body.template operator()<Pass::grad_q>();
  if constexpr (kKeysInOnePass) {
    body.template operator()<Pass::grad_kv>();
  } else {
    body.template operator()<Pass::grad_k>();
    body.template operator()<Pass::grad_v>();
  }
}

// What a call does to its scores beside the masks. `dense` is for values that are read pair by
// pair, and then any relative bias goes the slow way too.
enum class Extras : std::uint8_t { none, relative, dense };

inline Extras extras_of(const Attention& problem) {
  if (problem.bias || problem.mask || (!problem.out && problem.scale.is_per_row()))
    return Extras::dense;
  return problem.relative ? Extras::relative : Extras::none;
}

struct Side {
  HeadRows operands[2];  // Of widths qk_size and v_size.
  int rows;
};

struct Sweep {
  Attention problem;
  Side own, streamed;
  Out weighted, gradient;
  Schedule schedule;
  SliceSums slice_sums;
};

// Queues the schedule, and zeroes the results' rows that no block will write.
Sweep plan_sweep(const Attention& problem, Pass pass, int own_rows, Call& call);

// To be called once the sweep's kernel is queued.
void finish_sweep(const Sweep& sweep, Call& call);

}  // namespace hyperfuse::hstu
