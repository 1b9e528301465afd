// The gradients of the streams and of `fn` on the tensor cores, with the backward of any `post`.
//
// A block has one column tile, and takes tiles of 8 tokens. Each warp has one chunk of one stream.
// It finds that gradient of x_new, and from all the streams' that of x.
#include <algorithm>
#include <atomic>
#include <vector>

#include "mhc/pre/sm80/pre_bwd_fused_gemms.cuh"
#include "mhc/pre/sm80/pre_bwd_fused_loads.cuh"
#include "ptx/barrier.cuh"

namespace hyperfuse::mhc::sm80::fused {
namespace {

template <class C>
using Gemms = FnGemms<typename C::T, C::kRowTiles>;

// As in `post_parts`. An odd number of vectors avoids bank conflicts.
template <class C>
using PostSums = float[C::kChunks][kTokensPerTile][post_part_stride(C::kStreams) | 4];

template <class C>
struct SharedStorage {
  Stage<C> stages[C::kStages];
  gpu::Vector<float, 4> grad_x_new[C::kChunks][C::kStreams][2][gpu::kWarpSize];
  // By the tile's parity: other chunks' warps do not wait for those that read the last tile's.
  PostSums<C> post_sums[2];
  alignas(kAlignment) typename Gemms<C>::SharedParts third_parts[kWarps];
  TokenLoader<C> loader;
};

template <class C, bool kHasPost>
class Warp {
  using T = typename C::T;
  static constexpr int kStreams = C::kStreams;
  using Values = float[kLaneColumns];

 public:
  HF_DEVICE Warp(const StreamGradientParams& params, SharedStorage<C>& shared)
      : params_(params),
        pre_(params.backward.forward),
        shared_(shared),
        warp_(gpu::warp_index()),
        column_tile_(static_cast<int>(blockIdx.x % params.column_tiles)),
        token_split_(static_cast<int>(blockIdx.x / params.column_tiles)) {}

  HF_DEVICE void run() const {
    const int stride = params_.token_splits * kTokensPerTile;
    // Iterate from the last token, which the previous pass left in L2.
    int first = (ceil_div(tokens(), kTokensPerTile) - 1 - token_split_) * kTokensPerTile;
    HF_NO_UNROLL
    for (Stage<C>& stage : shared_.stages) TokenLoader<C>::initialise(stage, warp_, pre_.streams);
    shared_.loader.plan(params_, first_column());
    __syncthreads();
    // The kernel before has waited for `fn`.
    Gemms<C> gemms(pre_, stream(), chunk_start(), shared_.third_parts[warp_]);
    ptx::pdl_wait_and_trigger();
    HF_NO_UNROLL
    for (int stage = 0; stage < C::kStages - 1; ++stage)
      start_loading(stage, first - stage * stride);

    HF_NO_UNROLL
    for (unsigned tile = 0;; ++tile, first -= stride) {
      ptx::cp_async_wait<C::kStages - 2>();
      __syncthreads();
      if (kHasPost && tile > 0) store_post_parts(shared_.post_sums[(tile - 1) % 2], first + stride);
      if (first < 0) return;
      start_loading(tile + C::kStages - 1, first - (C::kStages - 1) * stride);
      run_tile(shared_.stages[tile % C::kStages], shared_.post_sums[tile % 2], first, gemms);
      if (first >= stride && (tile + 1) % kMaxChainTiles != 0) [[likely]]
        continue;
      // The shuffle keeps the stores' addresses from being hoisted into the mainloop's registers.
      const int own_chunk = __shfl_sync(gpu::kAllLanes, chunk_start(), 0);
      if (float* part = fn_part(params_, token_split_))
        gemms.store_gradient(pre_, stream(), own_chunk, part, tile >= kMaxChainTiles);
    }
  }

 private:
  // So the warps of stream 0, which also have h, are on different schedulers.
  HF_DEVICE int stream() const { return warp_ / C::kChunks; }
  HF_DEVICE int chunk() const { return warp_ % C::kChunks; }
  HF_DEVICE int tokens() const { return static_cast<int>(pre_.tokens); }
  HF_DEVICE unsigned row_bytes() const { return pre_.width * sizeof(T); }
  HF_DEVICE int first_column() const { return column_tile_ * C::kColumns; }
  HF_DEVICE int chunk_start() const { return first_column() + chunk() * kChunkColumns; }

  // A missing token can only be in a block's first tile, so it keeps the stage's zeros.
  HF_DEVICE void start_loading(unsigned tile, int first_token) const {
    if (first_token >= 0 && first_token + warp_ < tokens())
      shared_.loader.start(shared_.stages[tile % C::kStages], warp_, first_token + warp_);
    ptx::cp_async_commit();
  }

  HF_DEVICE LaneChunk<T> read(const Stage<C>& stage, int row) const {
    return gpu::load<kLaneColumns>(
        &stage.tokens[lane_g()].rows[row][chunk() * kChunkColumns + lane_t() * kLaneColumns]);
  }

  HF_DEVICE void run_tile(const Stage<C>& stage, PostSums<C>& post_sums, int first_token,
                          auto& gemms) const {
    const auto& token_grads = stage.coefficients[lane_g()].grads;
    Values x_new;
    read_x_new(stage, x_new);
    Values grads;
    HF_UNROLL
    for (int c = 0; c < kLaneColumns; ++c) grads[c] = token_grads.x_factor * x_new[c];
    gemms.run(grads, token_grads.dots, LaneChunk<T>::rounded(x_new));
    const LaneChunk<T> grad_y = read(stage, C::kGradYRow);
    const LaneChunk<T> later = read(stage, C::kLaterRows + stream());
    HF_UNROLL
    for (int c = 0; c < kLaneColumns; ++c)
      grads[c] = fmaf(token_grads.gate[stream()], grad_y[c], grads[c]) + later[c];
    kHasPost ? share_gradient(stage, post_sums, first_token, grads)
             : store_stream(first_token, grads);
  }

  // The warps of a chunk exchange their gradients of x_new.
  HF_DEVICE void share_gradient(const Stage<C>& stage, PostSums<C>& post_sums, int first_token,
                                const Values& grads) const {
    const int lane = gpu::unhoisted_lane_index();
    HF_UNROLL
    for (int half = 0; half < 2; ++half) {
      shared_.grad_x_new[chunk()][stream()][half][lane] = gpu::Vector<float, 4>::rounded(
          {grads[4 * half], grads[4 * half + 1], grads[4 * half + 2], grads[4 * half + 3]});
    }
    float of_post = 0;
    gpu::add_products(of_post, read(stage, C::kHRow), grads);
    of_post = gpu::warp_reduce_sum<4>(of_post);
    ptx::named_barrier_sync(1 + chunk(), kStreams * gpu::kWarpSize);
    if (lane % 4 == 0 && stream() < pre_.streams) post_sums[chunk()][lane / 4][stream()] = of_post;
    through_post(stage, post_sums, first_token, lane);
  }

  // In the order of `mixed`.
  HF_DEVICE void read_x_new(const Stage<C>& stage, Values& x_new) const {
    const auto& weights = stage.coefficients[lane_g()].weights;
    const LaneChunk<T> first = read(stage, kHasPost ? C::kHRow : stream());
    const float weight = kHasPost ? weights[0][stream()] : 1;
    HF_UNROLL
    for (int c = 0; c < kLaneColumns; ++c) x_new[c] = weight * first[c];
    HF_UNROLL
    for (int i = 0; i < (kHasPost ? kStreams : 0); ++i) {
      const LaneChunk<T> x = read(stage, i);
      HF_UNROLL
      for (int c = 0; c < kLaneColumns; ++c)
        x_new[c] = fmaf(weights[1 + i][stream()], x[c], x_new[c]);
    }
  }

  // The gradient of h, for s = 0, or of stream s - 1. Calls use(j, the gradient of x_new[j]).
  HF_DEVICE void source_gradient(const Stage<C>& stage, int s, int lane, Values& sum,
                                 auto use) const {
    float weights[kStreams];
    gpu::load_floats<smaller(kStreams, 4)>(weights, stage.coefficients[lane / 4].weights[s]);
    HF_UNROLL
    for (int j = 0; j < kStreams; ++j) {
      const auto& halves = shared_.grad_x_new[chunk()][j];
      const gpu::Vector<float, 4> loaded[2] = {halves[0][lane], halves[1][lane]};
      Values grads;
      HF_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) {
        grads[c] = loaded[c / 4][c % 4];
        sum[c] = j == 0 ? weights[j] * grads[c] : fmaf(weights[j], grads[c], sum[c]);
      }
      use(j, grads);
    }
  }

  HF_DEVICE void through_post(const Stage<C>& stage, PostSums<C>& post_sums, int first_token,
                              int lane) const {
    const int n = pre_.streams;
    const LaneChunk<T> x = read(stage, stream());
    float of_comb[round_up(kStreams, 4)] = {};
    Values sum;
    source_gradient(stage, 1 + stream(), lane, sum,
                    [&](int j, const Values& grads) { gpu::add_products(of_comb[j], x, grads); });
    store_stream(first_token, sum);
    HF_UNROLL
    for (int first = 0; first < kStreams; first += 4) {
      const float total = gpu::quad_reduce_scatter(of_comb + first);
      const int j = first + lane % 4;
      if (stream() < n && j < n) post_sums[chunk()][lane / 4][(1 + stream()) * n + j] = total;
    }
    if (stream() > 0) return;
    source_gradient(stage, 0, lane, sum, [](int /*j*/, const Values& /*grads*/) {});
    store(params_.previous.grad_h, first_token, 1, sum);
  }

  HF_DEVICE void store_stream(int first_token, const Values& values) const {
    store(params_.grad_x, first_token, pre_.streams, values);
  }

  // Writes the warp's stream of `array [tokens, streams, d]`.
  HF_DEVICE void store(OutputPtr array, int first_token, int streams, const Values& values) const {
    const int lane = gpu::unhoisted_lane_index();
    const int column = chunk_start() + lane % 4 * kLaneColumns;
    const int token = first_token + lane / 4;
    const bool exists =
        token < tokens() && stream() < streams && column < static_cast<int>(pre_.width);
    const unsigned row = static_cast<unsigned>(token) * streams + stream();
    std::byte* target =
        array.as<std::byte>() + std::uint64_t{row} * row_bytes() + column * sizeof(T);
    const auto rounded = LaneChunk<T>::rounded(values);
    HF_UNROLL
    for (int i = 0; i < LaneChunk<T>::kWords; i += 4) {
      ptx::store_if(
          exists, target + 4 * i,
          {rounded.words[i], rounded.words[i + 1], rounded.words[i + 2], rounded.words[i + 3]});
    }
  }

  // The last threads each add up the chunks for one vector of a token's part.
  HF_DEVICE void store_post_parts(const PostSums<C>& post_sums, int first_token) const {
    constexpr unsigned kVectors = post_part_stride(kStreams) / 4;
    const unsigned number = kThreads - 1 - gpu::unhoisted_thread_index();
    const unsigned token_in_tile = number / kVectors;
    const unsigned entry = number % kVectors * 4;
    const unsigned stride = post_part_stride(pre_.streams);
    const unsigned token = first_token + token_in_tile;
    if (token_in_tile >= kTokensPerTile || token >= tokens() || entry >= stride) return;
    float4 sum{};
    gpu::accumulate<C::kChunks, sizeof(post_sums[0]) / sizeof(float4)>(
        sum, reinterpret_cast<const float4*>(&post_sums[0][token_in_tile][entry]));
    float* part = params_.post_parts + std::uint64_t{token} * (params_.column_tiles * stride);
    *reinterpret_cast<float4*>(part + (column_tile_ * stride + entry)) = sum;
  }

  const StreamGradientParams& params_;
  const PreParams& pre_;
  SharedStorage<C>& shared_;
  int warp_, column_tile_, token_split_;
};

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerMultiprocessor)
    fused_backward_kernel(const __grid_constant__ StreamGradientParams params) {
  static_assert(sizeof(SharedStorage<C>) <= gpu::kPortableSharedBytes);
  extern __shared__ __align__(kAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(memory);
  params.has_post() ? Warp<C, true>(params, shared).run() : Warp<C, false>(params, shared).run();
}

template <class C>
gpu::Launch launch_of(std::int64_t blocks) {
  return {.blocks = blocks, .threads = kThreads, .shared_bytes = sizeof(SharedStorage<C>)};
}

// Cached, since the occupancy query is slow. Most GPUs have less shared memory than Hopper.
template <class C>
int blocks_per_wave(Device device) {
  static std::vector<std::atomic<int>> known(gpu::devices().size());
  std::atomic<int>& blocks = known[device.index];
  if (blocks == 0) {
    const gpu::DeviceGuard guard(device);
    blocks = std::max(launch_of<C>(1).resident_blocks(fused_backward_kernel<C>), 1) *
             gpu::multiprocessors(device);
  }
  return blocks;
}

}  // namespace

void run(const PreBackwardParams& backward, const PostBackwardParams* previous,
         const TokenGradients& tokens, gpu::PendingSums& sums, Call& call) {
  const auto enqueue = [&]<class C>() {
    const auto params = StreamGradientParams::plan(backward, previous, tokens, C::kColumns,
                                                   blocks_per_wave<C>(call.device()), sums, call);
    launch_of<C>(params.blocks()).enqueue(call, fused_backward_kernel<C>, params);
  };
  const int n = backward.forward.streams;
  gpu::with_device_type(backward.forward.dtype, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      if (n > 4) return enqueue.template operator()<Config<T, kMaxStreams>>();
    }
    if (n > 2) return enqueue.template operator()<Config<T, 4>>();
    enqueue.template operator()<Config<T, 2>>();
  });
}

}  // namespace hyperfuse::mhc::sm80::fused
