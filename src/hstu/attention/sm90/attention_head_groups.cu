// The relative bias with up to 128 columns of several heads in a work tile. A consumer makes each
// tile of the bias once for all of them, and adds up their dS before it reduces the weights'
// gradients.
//
// The producer and the shared memory are those of attention_kernel.cuh.
#include "hstu/attention/sm90/attention_kernel.cuh"
#include "hstu/attention/sm90/work_tile.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

constexpr int kColumns = 128;

// The rows of a group's heads. It stands in for a Tile of one head.
template <int kRows, int kHeadDim, int kHeads>
struct HeadTiles {
  Tile<kRows, kHeadDim> heads[kHeads];

  static CUtensorMap map_of(const gpu::JaggedRows& tensor) {
    return Tile<kRows, kHeadDim>::map_of(tensor, kHeads);
  }

  HF_DEVICE void load(const CUtensorMap& map, int row, int rows_left, int group,
                      ptx::Barrier& loaded) {
    loaded.arrive_and_expect_tx(sizeof(heads));
    ptx::tma_load(heads, map, gpu::jagged_tile(kRows, row, rows_left, group * kHeads, 0).axes,
                  loaded);
  }
};

template <class T, Pass kPass, int kHeadDim, BiasMode kBiasMode>
struct GroupConfig : Config<T, kPass, kHeadDim, kBiasMode> {
  // With four heads the dQ pass spills.
  static constexpr int kHeads = kPass == Pass::grad_q ? 2 : kColumns / kHeadDim;
  static constexpr TileShape kShape =
      kPass == Pass::out ? TileShape{64, 4, 3, 2} : TileShape{64, 3, 2, 1};
  static constexpr int kBlockN = kShape.block_n;
  static constexpr int kElements = kBlockN / 2;  // A lane's share of a tile.

  using BiasTile = sm90::BiasTile<kBlockM, kBlockN, kPass == Pass::grad_q>;
  using QTile = HeadTiles<kBlockM, kHeadDim, kHeads>;
  using KvTile = HeadTiles<kBlockN, kHeadDim, kHeads>;
  // The backward has no registers for the bias's terms while a head's GEMMs run.
  using Scratch = float4[has_ds_gemm(kPass) ? kElements / 4 : 1][kConsumers * kWarpgroupThreads];
};

template <class C, Pass kPass>
class GroupConsumer {
  using T = typename C::T;
  static constexpr int kElements = C::kElements;
  static constexpr bool kIsBackward = has_ds_gemm(kPass);
  // In the forward, one head's activation runs during the GEMMs of its neighbours.
  static constexpr int kBuffers = kIsBackward ? 1 : 2;
  // There are no registers for anything else while a GEMM runs.
  static constexpr bool kIsSerial = kPass == Pass::grad_kv;
  using Rounded = std::uint32_t[C::kBlockN / kMmaK][4];

 public:
  HF_DEVICE GroupConsumer(const Params& params, SharedStorage<C>& shared, int warp)
      : problem_(params.mainloop.problem), shared_(shared), warp_(warp) {}

  HF_DEVICE void run() {
    for (;; ++work_index_) {
      shared_.pipeline_q.consumer_wait(work_index_);
      const WorkTile& work = shared_.work_tile(work_index_);
      if (gpu::warp_any(work.head == WorkTile::kNoHead)) return;
      HF_UNROLL
      for (int head = 0; head < C::kHeads; ++head) sums_[head] = {};
      TimeGradients<kElements> time_gradients;
      HF_NO_UNROLL
      for (bool is_last = false; !is_last; ++n_index_) {
        shared_.pipeline_k.consumer_wait(n_index_);
        const NTile tile = shared_.n_tile(n_index_);
        is_last = gpu::warp_any(tile.is_last);
        add_tile({work.m_tile.sequence, 0,
                  FragmentCoord(work.m_tile.first + warp_ * kWarpRows, tile.first), false,
                  tile.mask_mode},
                 is_last, time_gradients);
        shared_.pipeline_k.consumer_release(n_index_);
        shared_.pipeline_v.consumer_release(n_index_);
      }
      if constexpr (kPass == Pass::grad_q) time_gradients.finish(problem_.tables);
      HF_UNROLL
      for (int head = 0; head < C::kHeads; ++head) {
        sums_[head].store(problem_, {}, {work.m_tile.sequence, work.m_tile.first, MTile::kNoSplit},
                          work.head * C::kHeads + head, warp_ * kWarpRows);
      }
    }
  }

 private:
  HF_DEVICE void add_tile(const Fragment& fragment, bool is_last,
                          TimeGradients<kElements>& time_gradients) {
    const TiledBias bias(problem_, shared_.bias_tile(n_index_), shared_.relative.tables,
                         warp_ * kWarpRows);
    if constexpr (kIsSerial) make_terms(fragment, bias);
    shared_.pipeline_v.consumer_wait(n_index_);
    HF_UNROLL
    for (int head = 0; head < kBuffers; ++head) {
      issue_qk_gemms(head);
      ptx::wgmma_commit();
    }
    if constexpr (!kIsSerial) make_terms(fragment, bias);

    float ds_of_heads[kElements];
    HF_UNROLL
    for (int head = 0; head < C::kHeads; ++head) {
      ptx::wgmma_wait<kBuffers - 1>();
      if (is_last && head == C::kHeads - 1) shared_.pipeline_q.consumer_release(work_index_);
      activate(head, ds_of_heads);
      issue_pv_gemms(head);
      if (head + kBuffers < C::kHeads) {
        if constexpr (kIsSerial) {
          ptx::wgmma_commit();
          ptx::wgmma_wait<0>();
        }
        issue_qk_gemms(head + kBuffers);
      }
      ptx::wgmma_commit();
    }
    if constexpr (kPass == Pass::grad_q) {
      add_relative_gradients(problem_, fragment, bias, terms_.generic_chunks, ds_of_heads,
                             time_gradients);
    }
    ptx::wgmma_wait<0>();
    HF_UNROLL
    for (int head = 0; head < C::kHeads; ++head) {
      if constexpr (has_pv_gemm(kPass)) ptx::fence_operand(sums_[head].pv);
      if constexpr (kIsBackward) ptx::fence_operand(sums_[head].dqk);
    }
  }

  // The arguments that a score of 0 would have. They hold the mask too.
  HF_DEVICE void make_terms(const Fragment& fragment, const auto& bias) {
    float (&terms)[kElements] = terms_.s;
    bias.write_terms(terms);
    float alpha = 1;
    terms_.mask_and_add_generic_terms(problem_, fragment, bias, alpha);
    HF_UNROLL
    for (int i = 0; kIsBackward && i < kElements; i += 4) {
      shared_.scratch[i / 4][threadIdx.x] = {terms[i], terms[i + 1], terms[i + 2], terms[i + 3]};
    }
  }

  HF_DEVICE void issue_qk_gemms(int head) {
    const int first_row = warp_ / 4 * kWarpgroupRows;
    ptx::wgmma_fence();
    issue_qk_gemm<T>(s_[head % kBuffers], shared_.q(work_index_)[0].heads[head], first_row,
                     shared_.k(n_index_).heads[head]);
    if constexpr (kIsBackward) {
      issue_qk_gemm<T>(dp_, shared_.q(work_index_)[1].heads[head], first_row,
                       shared_.v(n_index_).heads[head]);
    }
  }

  HF_DEVICE void activate(int head, float (&ds_of_heads)[kElements]) {
    const float alpha = problem_.alpha.as<float>() * Silu<T>::kUnit;
    const float early_factor = kIsBackward ? GradientFactors<T>(problem_).early : 1;
    float (&s)[kElements] = s_[head % kBuffers];
    ptx::fence_operand(s);
    if constexpr (kIsBackward) ptx::fence_operand(dp_);
    HF_UNROLL
    for (int first = 0; first < kElements; first += 4) {
      const float4 stored = kIsBackward ? shared_.scratch[first / 4][threadIdx.x] : float4{};
      const float terms[] = {stored.x, stored.y, stored.z, stored.w};
      const auto silu_at = [&](int i) {
        return Silu<T>(fmaf(s[i], alpha, kIsBackward ? terms[i - first] : terms_.s[i]),
                       kIsBackward ? dp_[i] : 0);
      };
      HF_UNROLL
      for (int i = first; i < first + 4; i += 2) {
        const Silu<T> pair[] = {silu_at(i), silu_at(i + 1)};
        p_[head % kBuffers][i / 8][i / 2 % 4] = gpu::pack<T>(pair[0].value, pair[1].value);
        ds_[i / 8][i / 2 % 4] = gpu::pack<T>(early_factor * pair[0].ds, early_factor * pair[1].ds);
        ds_of_heads[i] = head == 0 ? pair[0].ds : ds_of_heads[i] + pair[0].ds;
        ds_of_heads[i + 1] = head == 0 ? pair[1].ds : ds_of_heads[i + 1] + pair[1].ds;
      }
    }
    if constexpr (has_pv_gemm(kPass)) ptx::fence_operand(p_[head % kBuffers]);
    if constexpr (kIsBackward) ptx::fence_operand(ds_);
  }

  HF_DEVICE void issue_pv_gemms(int head) {
    ptx::wgmma_fence();
    if constexpr (has_pv_gemm(kPass))
      issue_pv_gemm<T>(sums_[head].pv, p_[head % kBuffers], shared_.v(n_index_).heads[head]);
    if constexpr (kIsBackward)
      issue_pv_gemm<T>(sums_[head].dqk, ds_, shared_.k(n_index_).heads[head]);
  }

  const GpuAttentionParams& problem_;
  SharedStorage<C>& shared_;
  int warp_;
  unsigned work_index_ = 0, n_index_ = 0;  // Pipeline counts.
  Scores<T, kPass, C::kBlockN> terms_;
  float s_[kBuffers][kElements], dp_[kElements];
  Rounded p_[kBuffers], ds_;
  Accumulators<T, kPass, C::kHeadDim> sums_[C::kHeads];
};

}  // namespace

void run_mainloop_in_head_groups(const GpuAttentionParams& problem, Call& call) {
  with_types<Backend::sm90>(problem, [&]<class T, int kHeadDim>() {
    if constexpr (kHeadDim < kColumns) {
      enqueue_passes<GroupConfig, GroupConsumer, T, kHeadDim, BiasMode::relative>(problem, call);
    }
  });
}

}  // namespace hyperfuse::hstu::sm90
