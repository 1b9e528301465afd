// The collapse and the output norm of one token, by a block: a half-warp a group. The squares are
// added in the order of the one-pass kernel, which makes the bits the same.
#pragma once

#include "mhc/pre/gpu/out_norm.cuh"
#include "mhc/pre/gpu/projection.cuh"

namespace hyperfuse::mhc::sm80 {

inline constexpr int kGroupLanes = gpu::kWarpSize / 2;
inline constexpr int kGroupsAtOnce = 16;

template <int N, class T, int kCount>
class TokenCollapse {
  using Vector = gpu::Vector<T, kCount>;

 public:
  HF_DEVICE TokenCollapse(const PreParams& pre, SplitK split_k, std::int64_t token)
      : pre_(pre), split_k_(split_k), token_(token), y_(pre.y.as<T>() + token * pre.width) {}

  HF_DEVICE void prefetch_norm_weights() const {
    constexpr int kBytes = 64;
    const std::int64_t bytes =
        pre_.width * (pre_.norm_weight_is_narrow ? sizeof(T) : sizeof(float));
    HF_NO_UNROLL
    for (std::int64_t at = threadIdx.x * kBytes; at < bytes; at += blockDim.x * kBytes)
      ptx::prefetch_l2(pre_.norm_weight.as<std::byte>() + at);
  }

  // `parts` has two halves for each of the `groups`.
  HF_DEVICE void run(const float* parts, int groups) const {
    __shared__ float group_squares[kGroupsAtOnce];
    __shared__ float group_dots[kGroupsAtOnce][4];
    const int half_warp = static_cast<int>(threadIdx.x / kGroupLanes);
    const int half_warps = static_cast<int>(blockDim.x / kGroupLanes);
    float gate[N];
    find_gate(gate, parts, groups);

    float total = 0;
    float dot = 0;
    HF_NO_UNROLL
    for (int first = 0; first < split_k_.groups; first += half_warps) {
      DotsWithY dots;
      const float squares = collapse(first + half_warp, gate, dots);
      if (!pre_.norm_weight) continue;
      const float of_group = gpu::warp_reduce_sum<kGroupLanes>(squares);
      if (first > 0) __syncthreads();
      if (threadIdx.x % kGroupLanes == 0) group_squares[half_warp] = of_group;
      if (saves_y_dots()) {
        const float of_stream = dots.half_warp_sum();
        if (threadIdx.x % kGroupLanes < 4) group_dots[half_warp][threadIdx.x % 4] = of_stream;
      }
      __syncthreads();
      total += gpu::add_in_order<kGroupsAtOnce>(group_squares, half_warps, 1);
      if (saves_y_dots())
        dot += gpu::add_in_order<kGroupsAtOnce>(&group_dots[0][threadIdx.x % 4], half_warps, 4);
    }
    if (!pre_.norm_weight) return;
    if (saves_y_dots()) DotsWithY::save_if(threadIdx.x < 4, dot, saved());
    const float factor = inverse_rms(total, pre_.width, pre_.out_norm_eps);
    HF_NO_UNROLL
    for (int group = half_warp; group < split_k_.groups; group += half_warps)
      normalise(group, factor);
  }

  // The same by one warp, for at most kGroupsAtOnce groups, which `parts` has too.
  HF_DEVICE void run_in_warp(const float* parts) const {
    const int half_warp = gpu::lane_index() / kGroupLanes;
    float gate[N];
    find_gate(gate, parts, split_k_.groups);
    float total = 0;
    float dot = 0;
    HF_NO_UNROLL
    for (int first = 0; first < split_k_.groups; first += 2) {
      DotsWithY dots;
      const float squares = collapse(first + half_warp, gate, dots);
      if (!pre_.norm_weight) continue;
      const float of_group = gpu::warp_reduce_sum<kGroupLanes>(squares);
      total += __shfl_sync(gpu::kAllLanes, of_group, 0);
      total += __shfl_sync(gpu::kAllLanes, of_group, kGroupLanes);
      if (!saves_y_dots()) continue;
      const float of_stream = dots.half_warp_sum();
      dot += of_stream;  // Only the first half-warp's counts.
      dot += __shfl_xor_sync(gpu::kAllLanes, of_stream, kGroupLanes);
    }
    if (!pre_.norm_weight) return;
    if (saves_y_dots()) DotsWithY::save_if(gpu::lane_index() < 4, dot, saved());
    const float factor = inverse_rms(total, pre_.width, pre_.out_norm_eps);
    HF_NO_UNROLL
    for (int group = half_warp; group < split_k_.groups; group += 2) normalise(group, factor);
    __syncwarp();
  }

 private:
  HF_DEVICE bool saves_y_dots() const { return DotsWithY::are_saved<N, T>(pre_); }
  HF_DEVICE float* saved() const { return pre_.saved.as<float>() + token_ * sums_stride(N); }

  HF_DEVICE void find_gate(float (&gate)[N], const float* parts, int groups) const {
    const float own_gate = lane_gate(parts, groups);
    HF_UNROLL
    for (int i = 0; i < N; ++i) gate[i] = __shfl_sync(gpu::kAllLanes, own_gate, i);
  }

  // Lane i < N returns stream i's gate. The others add up the squares.
  HF_DEVICE float lane_gate(const float* parts, int groups) const {
    const int lane = gpu::lane_index();
    const int stream = lane < N ? lane : 0;
    if (pre_.given_gate) return pre_.given_gate.as<float>()[token_ * N + stream];
    const float scale = pre_.scale.as<float>()[0];
    const float base = pre_.base.as<float>()[stream];
    const float sum =
        add_groups(parts + token_ * 2 * groups * sums_stride(N) + (lane < N ? lane : mix_count(N)),
                   groups, sums_stride(N));
    const float factor = norm_factor(pre_, __shfl_sync(gpu::kAllLanes, sum, N), N * pre_.width);
    return gate_of(logit_of(sum, factor, scale, base), pre_.eps);
  }

  // Calls use(whether it exists, column, load(column)) for this lane's vectors of a group, `kBatch`
  // loads at a time.
  template <int kBatch>
  HF_DEVICE void for_vectors(int group, auto load, auto use) const {
    constexpr int kStep = kGroupLanes * kCount;
    const std::int64_t begin = split_k_.first_column(group) + threadIdx.x % kGroupLanes * kCount;
    const auto columns =
        static_cast<int>(min(split_k_.first_column(group + 1), pre_.width) - begin);
    HF_NO_UNROLL
    for (int first = 0; first < columns; first += kBatch * kStep) {
      decltype(load(begin)) batch[kBatch];
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i)
        batch[i] = load(begin + (first + i * kStep < columns ? first + i * kStep : first));
      HF_UNROLL
      for (int i = 0; i < kBatch; ++i)
        use(first + i * kStep < columns, begin + first + i * kStep, batch[i]);
    }
  }

  // Returns the lane's squares.
  HF_DEVICE float collapse(int group, const float (&gate)[N], DotsWithY& dots) const {
    return saves_y_dots() ? collapse<true>(group, gate, dots) : collapse<false>(group, gate, dots);
  }

  template <bool kHasDots>
  HF_DEVICE float collapse(int group, const float (&gate)[N], DotsWithY& dots) const {
    const T* x = pre_.x.as<T>() + token_ * N * pre_.width;
    float squares = 0;
    for_vectors<(N > 4 || kHasDots ? 2 : 4)>(
        group,
        [&](std::int64_t column) { return StreamVectors<N, T, kCount>(x + column, pre_.width); },
        [&](bool exists, std::int64_t column, const auto& streams) {
          const Vector y = streams.collapse(gate);
          gpu::store_if(exists, y_ + column, y);
          float more = squares;
          gpu::add_products(more, y, y);
          if (exists) squares = more;
          if (kHasDots && exists) dots.add(streams, y);
        });
    return squares;
  }

  // A thread reads only what it has written itself.
  HF_DEVICE void normalise(int group, float factor) const {
    struct Loaded {
      Vector y;
      float weights[kCount];
    };
    for_vectors<4>(
        group,
        [&](std::int64_t column) {
          Loaded loaded{gpu::load<kCount>(y_ + column), {}};
          load_norm_weights<T>(pre_, column, loaded.weights);
          return loaded;
        },
        [&](bool exists, std::int64_t column, const Loaded& loaded) {
          gpu::store_if(exists, y_ + column, normalised_vector(loaded.y, factor, loaded.weights));
        });
  }

  const PreParams& pre_;
  SplitK split_k_;
  std::int64_t token_;
  T* y_;
};

}  // namespace hyperfuse::mhc::sm80
