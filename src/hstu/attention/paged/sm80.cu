// The paged mainloop (hstu/attention/paged/gpu/kernel.cuh) with mma.sync.
#include "gpu/sm80/tile.cuh"
#include "hstu/attention/paged/gpu/kernel.cuh"

namespace hyperfuse::hstu::sm80 {

using namespace gpu::sm80;

namespace {

template <class Element, int kHeadDimension>
struct Config {
  using T = Element;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr int kRowBytes = kHeadDim * sizeof(T);
  static constexpr int kBlockM = kRowBytes > 512 ? 32 : 64;
  static constexpr int kBlockN = kRowBytes >= 512 ? 16 : 32;
  static constexpr int kStages = kRowBytes > 512 ? 2 : 3;
  static constexpr int kThreads = kBlockM / kWarpRows * gpu::kWarpSize;
  static constexpr int kBlocks = 2;

  using QTile = Tile<T, kBlockM, kHeadDim>;
  using KvTile = Tile<T, kBlockN, kHeadDim>;

  static HF_DEVICE bool is_fp8(const PagedKv& pages) { return pages.is_fp8(); }

  static HF_DEVICE void publish_tiles() { __syncthreads(); }

  static HF_DEVICE void begin_qk_gemm(float (&s)[kBlockN / 2], const QTile& q, const KvTile& k,
                                      int warp, bool has_rows) {
    HF_UNROLL
    for (int i = 0; i < kBlockN / 2; ++i) s[i] = 0;
    if (has_rows)
      gemm_qk<OperandA<T>>(s, q.template part<kWarpRows>(warp * kWarpRows), k, kHeadDim);
  }

  static HF_DEVICE void end_qk_gemm(float (& /*s*/)[kBlockN / 2]) {}

  static HF_DEVICE void begin_pv_gemm(float (&sums)[kHeadDim / 2], const float (&p)[kBlockN / 2],
                                      const KvTile& v, bool has_rows) {
    if (has_rows) gemm_pv<OperandA<T>>(sums, p, v);
  }

  static HF_DEVICE void end_pv_gemm(float (& /*sums*/)[kHeadDim / 2]) {}
};

}  // namespace

void attend_paged(const AttentionParams& problem, Call& call) {
  with_types<Backend::cuda>(problem, [&]<class T, int kHeadDim>() {
    static_assert(sizeof(PagedStorage<Config<T, kHeadDim>>) <= gpu::kPortableSharedBytes);
    enqueue_paged_attention<Config<T, kHeadDim>>(problem, call);
  });
}

}  // namespace hyperfuse::hstu::sm80
