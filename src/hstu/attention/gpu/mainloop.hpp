// The mainloop that all GPU attention kernels share. A block keeps an M tile, and iterates over N
// tiles. In the Q passes M is (Q, dO) and N is (K, V); in the KV passes they swap, so S is
// transposed. The kernels name their operands after the Q passes:
//
//   QK GEMM: S  = Q K^T       PV GEMM: pv  += silu(S) V             O, or dV in a KV pass
//            dP = dO V^T      dS GEMM: dqk += (dP * silu'(S)) K     dQ, or dK in a KV pass
//
// One block accumulates each result in a fixed order, with no atomics.
#pragma once

#include <cstdint>

#include "hstu/attention/gpu/scheduler.hpp"

namespace hyperfuse::hstu {

// What one launch computes. dK and dV are separate passes where registers hold only one of them.
enum class Pass : std::uint8_t { out, grad_q, grad_kv, grad_k, grad_v };

HF_HOST_DEVICE constexpr bool is_kv_pass(Pass pass) {
  return pass != Pass::out && pass != Pass::grad_q;
}
HF_HOST_DEVICE constexpr bool has_pv_gemm(Pass pass) {
  return pass != Pass::grad_q && pass != Pass::grad_k;
}
HF_HOST_DEVICE constexpr bool has_ds_gemm(Pass pass) {
  return pass != Pass::out && pass != Pass::grad_v;
}

// Whether the registers hold dK and dV together. On Hopper, dense values take some of them.
constexpr bool fuses_dk_dv(Backend backend, int head_dim, BiasMode bias_mode) {
  return head_dim <= (backend == Backend::sm90 && bias_mode == BiasMode::dense ? 64 : 128);
}

// Calls body<kPass>() for each pass of a backward.
template <Backend kBackend, int kHeadDim, BiasMode kBiasMode, class Body>
void for_backward_passes(Body body) {
  body.template operator()<Pass::grad_q>();
  if constexpr (fuses_dk_dv(kBackend, kHeadDim, kBiasMode)) {
    body.template operator()<Pass::grad_kv>();
  } else {
    body.template operator()<Pass::grad_k>();
    body.template operator()<Pass::grad_v>();
  }
}

// Where a pass stores its two accumulators; null if it lacks one.
HF_HOST_DEVICE OutputRows pv_result(const AttentionParams& problem, Pass pass) {
  if (!has_pv_gemm(pass)) return {};
  return is_kv_pass(pass) ? problem.grad_v : problem.out;
}

HF_HOST_DEVICE OutputRows dqk_result(const AttentionParams& problem, Pass pass) {
  if (!has_ds_gemm(pass)) return {};
  return is_kv_pass(pass) ? problem.grad_k : problem.grad_q;
}

struct Operands {
  HeadRows operands[2];  // (Q, dO) or (K, V), of widths qk_size and v_size.
  int rows, heads;
};

inline Operands query_operands(const AttentionParams& problem) {
  return {{problem.q, problem.grad_out}, problem.batch.query_rows, problem.heads};
}

inline Operands key_operands(const AttentionParams& problem) {
  return {{problem.k, problem.v}, problem.batch.key_rows, problem.kv_heads};
}

// The head of N's operands. `sharer` is an NTile's.
template <bool kIsKvPass>
HF_HOST_DEVICE int n_head_of(const AttentionParams& problem, int m_head, int sharer) {
  return kIsKvPass ? m_head * problem.heads_per_kv_head.divisor() + sharer
                   : problem.kv_head_of(m_head);
}

struct MainloopParams {
  GpuAttentionParams problem;
  Operands m, n;
  Schedule schedule;
  SplitKvPartials split_kv;
};

// Describes a pass's result for its scheduler, and queues the zeros that the scheduler leaves out.
PaddedResult padded_result(const AttentionParams& problem, OutputRows result, int width, Pass pass,
                           Call& call);

// Queues the scheduler, and zeroes the result rows that no block will write.
MainloopParams plan_pass(const GpuAttentionParams& problem, Pass pass, int block_m, int block_n,
                         Call& call);

// Queues the tables and the scheduler of the tf32 mainloop. Its passes share the schedule.
Schedule prepare_tf32(GpuAttentionParams& problem, int block_m, int head_groups, Call& call);

// Call it after queueing the pass's kernel. It combines any split-KV partials.
void finish_pass(const MainloopParams& mainloop, Call& call);

}  // namespace hyperfuse::hstu
