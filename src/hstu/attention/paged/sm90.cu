// The paged mainloop (hstu/attention/paged/gpu/kernel.cuh) with wgmma.
#include "hstu/attention/paged/gpu/kernel.cuh"
#include "hstu/attention/sm90/work_tile.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

struct PagedShape {
  int warpgroups, block_n, stages;
  int blocks;  // On a multiprocessor.
};

// With few rows memory is the limit, so several blocks keep loads in flight.
constexpr PagedShape few_rows_shape(int head_size) {
  if (head_size <= 64) return {1, 64, 4, 3};
  return head_size == 128 ? PagedShape{1, 32, 3, 3} : PagedShape{1, 32, 2, 2};
}

// With many and large heads it is L2, from which two warpgroups read half as much.
constexpr PagedShape many_rows_shape(int head_size) {
  if (head_size <= 64) return few_rows_shape(head_size);
  return {2, head_size == 128 ? 64 : 32, 4, 1};
}

template <class Element, int kHeadDimension, PagedShape kShape, bool kIsFp8>
struct Config {
  using T = Element;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr int kBlockM = kShape.warpgroups * kWarpgroupRows;
  static constexpr int kBlockN = kShape.block_n;
  static constexpr int kStages = kShape.stages;
  static constexpr int kThreads = kShape.warpgroups * kWarpgroupThreads;
  static constexpr int kBlocks = kShape.blocks;

  using QTile = Tile<kBlockM, kHeadDim>;
  using KvTile = Tile<kBlockN, kHeadDim>;

  // Deciding this at run time would cost registers.
  static HF_DEVICE bool is_fp8(const PagedKv& /*pages*/) { return kIsFp8; }

  static HF_DEVICE void publish_tiles() {
    ptx::fence_async_proxy();
    __syncthreads();
  }

  static HF_DEVICE void begin_qk_gemm(float (&s)[kBlockN / 2], const QTile& q, const KvTile& k,
                                      int warp, bool /*has_rows*/) {
    ptx::wgmma_fence();
    issue_qk_gemm<T>(s, q, kShape.warpgroups > 1 ? warp / 4 * kWarpgroupRows : 0, k);
    ptx::wgmma_commit();
  }

  static HF_DEVICE void end_qk_gemm(float (&s)[kBlockN / 2]) {
    ptx::wgmma_wait<0>();
    ptx::fence_operand(s);
  }

  static HF_DEVICE void begin_pv_gemm(float (&sums)[kHeadDim / 2], const float (&p)[kBlockN / 2],
                                      const KvTile& v, bool /*has_rows*/) {
    std::uint32_t rounded[kBlockN / kMmaK][4];
    HF_UNROLL
    for (int i = 0; i < kBlockN / 4; ++i)
      rounded[i / 4][i % 4] = gpu::pack<T>(p[2 * i], p[2 * i + 1]);
    ptx::fence_operand(rounded);
    ptx::fence_operand(sums);
    ptx::wgmma_fence();
    issue_pv_gemm<T>(sums, rounded, v);
    ptx::wgmma_commit();
  }

  static HF_DEVICE void end_pv_gemm(float (&sums)[kHeadDim / 2]) {
    ptx::wgmma_wait<0>();
    ptx::fence_operand(sums);
  }
};

// Both shapes add the same terms in the same order, so this choice changes no bit.
bool has_many_rows(const AttentionParams& problem, Device device) {
  const Batch& batch = problem.batch;
  const std::int64_t rows = std::int64_t{batch.query_rows} * problem.heads;
  return rows > std::int64_t{batch.sequences} * problem.kv_heads * kWarpgroupRows &&
         rows >= gpu::multiprocessors(device) * kWarpgroupRows / 2;
}

template <class T, int kHeadDim, PagedShape kShape>
void enqueue(const AttentionParams& problem, Call& call) {
  using C = Config<T, kHeadDim, kShape, false>;
  // The system keeps 1 KB for each block.
  static_assert(kShape.blocks * (sizeof(PagedStorage<C>) + 1024) <= 228 * 1024);
  if (problem.pages.is_fp8())
    return enqueue_paged_attention<Config<T, kHeadDim, kShape, true>>(problem, call);
  enqueue_paged_attention<C>(problem, call);
}

}  // namespace

void attend_paged(const AttentionParams& problem, Call& call) {
  with_types<Backend::sm90>(problem, [&]<class T, int kHeadDim>() {
    if (has_many_rows(problem, call.device()))
      return enqueue<T, kHeadDim, many_rows_shape(kHeadDim)>(problem, call);
    enqueue<T, kHeadDim, few_rows_shape(kHeadDim)>(problem, call);
  });
}

}  // namespace hyperfuse::hstu::sm90
