// An elementwise warp runs `post`, the collapse and the output norm for two tokens of every tile, a
// half-warp each.
#pragma once

#include "mhc/pre/gpu/out_norm.cuh"
#include "mhc/pre/sm90/cluster_reduce.cuh"
#include "mhc/pre/sm90/tma_copies.cuh"

namespace hyperfuse::mhc::sm90 {

template <class C>
class ElementwiseWarp {
  using T = typename C::T;

 public:
  HF_DEVICE ElementwiseWarp(const Block<C>& block, int elementwise_warp)
      : block_(block), shared_(block.shared), warp_(elementwise_warp) {}

  HF_DEVICE void run() const {
    if (has_norm()) stage_norm_weights();
    if constexpr (C::kPost) mix(0);
    HF_NO_UNROLL
    for (int tile = 0; block_.has_tile(tile); ++tile) {
      if constexpr (C::kPost) {
        if (block_.has_tile(tile + 1)) mix(tile + 1);
      }
      if (has_norm() && tile > 0) normalise(tile - 1);
      all_reduce_load(block_, tile, warp_, token_in_tile());
      collapse(tile);
      if constexpr (C::kPost) {
        shared_.collapsed[C::stage_index(tile)][warp_].arrive_for_warp();
      } else {
        __syncwarp();
        if (!block_.has_tile(tile + C::kStages)) continue;
        load_token(block_, tile + C::kStages, 2 * warp_);
        load_token(block_, tile + C::kStages, 2 * warp_ + 1);
      }
    }
    if (has_norm()) normalise(block_.last_tile());
  }

 private:
  static constexpr int kLanes = gpu::kWarpSize / 2;
  static constexpr int kCount = gpu::kFullVector<T>;
  using Vector = gpu::Vector<T, kCount>;

  HF_DEVICE const PreParams& params() const { return block_.params.pre; }
  HF_DEVICE bool has_norm() const { return C::kSavesYDots || params().norm_weight; }
  HF_DEVICE bool owns(int token) const { return block_.owner_of(token) == block_.rank; }
  // The dot products leave no registers for what follows from it.
  static HF_DEVICE int lane_of_warp() {
    return C::kSavesYDots ? gpu::unhoisted_lane_index() : gpu::lane_index();
  }
  static HF_DEVICE int lane() { return lane_of_warp() % kLanes; }
  HF_DEVICE int token_in_tile() const { return 2 * warp_ + lane_of_warp() / kLanes; }

  // Calls body(column) for this lane's vectors of the group, and perhaps some past its end.
  template <int kVector, class Body>
  HF_DEVICE void for_vectors(Body body) const {
    const int first = lane() * kVector;
    HF_UNROLL
    for (int skip = 0; skip < C::kColumns; skip += kLanes * kVector) {
      // A branch stops the iterations from overlapping, so only the last ones get one.
      if (skip > C::kColumns / 2 && skip >= block_.columns) break;
      body(first + skip);
    }
  }

  // `post`, in place. Short vectors leave registers for its 20 coefficients.
  HF_DEVICE void mix(int tile) const {
    constexpr int kShort = 4;
    Stage<C>& stage = shared_.stages[C::stage_index(tile)];
    shared_.loaded[C::stage_index(tile)].wait(C::phase(tile));
    const PostWeights<kStreams> weights(stage.post[token_in_tile()], stage.comb[token_in_tile()]);
    for_vectors<kShort>([&](int column) {
      T* x = stage.rows[token_in_tile()] + column;
      const auto x_new = StreamVectors<kStreams, T, kShort>(x, C::kColumns)
                             .mix(weights, gpu::load<kShort>(x + kStreams * C::kColumns));
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        *reinterpret_cast<gpu::Vector<T, kShort>*>(x + j * C::kColumns) = x_new.streams[j];
      }
    });
    __syncwarp();
    clear_missing_columns(block_, stage, token_in_tile(), lane(), kLanes);
    shared_.mixed[C::stage_index(tile)].arrive_for_warp();
  }

  // Calls make(column) for this lane's vectors of y, and stores them.
  template <class Make>
  HF_DEVICE void store_y(int tile, Make make) const {
    const int token = block_.token(tile, token_in_tile());
    const int columns = block_.exists(token) ? block_.columns : 0;
    T* y = params().y.template as<T>() + block_.offset(token);
    for_vectors<kCount>(
        [&](int column) { gpu::store_if(column < columns, y + column, make(column)); });
  }

  HF_DEVICE Vector& pending_y(int column) const {
    return reinterpret_cast<Vector&>(shared_.y[token_in_tile()][column]);
  }

  HF_DEVICE void collapse(int tile) const {
    const Stage<C>& stage = shared_.stages[C::stage_index(tile)];
    float gate[kStreams];
    gpu::load_floats<4>(gate, stage.gate[token_in_tile()]);
    const auto x_at = [&](int column) {
      return StreamVectors<kStreams, T, kCount>(stage.rows[token_in_tile()] + column, C::kColumns);
    };
    if (!has_norm()) return store_y(tile, [&](int column) { return x_at(column).collapse(gate); });

    // The norm is applied one tile later, which hides the all-reduce of y's squares.
    float squares = 0;
    ptx::Barrier& arrived = shared_.y_squares_arrived[tile & 1][warp_];
    // NOLINTNEXTLINE(misc-const-correctness): it grows where the dots are saved.
    int floats = 2;  // From each block.
    if constexpr (C::kSavesYDots) {
      DotsWithY dots;
      HF_NO_UNROLL
      for (int column = lane() * kCount; column < block_.columns; column += kLanes * kCount) {
        // The registers cannot hold a whole vector of each stream as floats.
        HF_UNROLL
        for (int half = 0; half < kCount; half += kCount / 2) {
          const StreamVectors<kStreams, T, kCount / 2> x(
              stage.rows[token_in_tile()] + column + half, C::kColumns);
          const auto y = x.collapse(gate);
          reinterpret_cast<gpu::Vector<T, kCount / 2>&>(shared_.y[token_in_tile()][column + half]) =
              y;
          gpu::add_products(squares, y, y);
          dots.add(x, y);
        }
      }
      __syncwarp();
      const float dot = dots.half_warp_sum();
      if (lane() < kStreams)
        ptx::store_remote(block_.owner_of(token_in_tile()),
                          &shared_.reduce.y_dots[tile & 1][token_in_tile()][lane()][block_.rank],
                          dot, arrived);
      for (int i = 0; i < 2; ++i) floats += owns(2 * warp_ + i) ? kStreams : 0;
    } else {
      for_vectors<kCount>([&](int column) {
        const Vector y = pending_y(column) = x_at(column).collapse(gate);
        float more = squares;
        gpu::add_products(more, y, y);
        if (column < block_.columns) squares = more;
      });
    }
    squares = gpu::warp_reduce_sum<kLanes>(squares);
    const int groups = block_.params.split_k.groups;
    if (ptx::elect_one())
      arrived.arrive_and_expect_tx(floats * groups * static_cast<int>(sizeof(float)));
    if (lane() < groups)
      ptx::store_remote(lane(), &shared_.reduce.y_squares[tile & 1][token_in_tile()][block_.rank],
                        squares, arrived);
  }

  HF_DEVICE void stage_norm_weights() const {
    static_assert(4 * kElementwiseThreads >= C::kColumns);
    const int column = 4 * (warp_ * gpu::kWarpSize + gpu::lane_index());
    float weights[4] = {};
    if (column < block_.columns)
      load_norm_weights<T>(params(), block_.first_column + column, weights);
    if (column < C::kColumns) {
      reinterpret_cast<gpu::Vector<float, 4>&>(shared_.norm_weights[column]) =
          gpu::Vector<float, 4>::rounded(weights);
    }
    ptx::named_barrier_sync(kElementwiseBarrier, kElementwiseThreads);
  }

  static HF_DEVICE float sum_of_groups(const float* first) {
    float parts[kMaxCluster];
    gpu::load_floats<4>(parts, first);
    float sum = 0;
    gpu::accumulate<kMaxCluster>(sum, parts);
    return sum;
  }

  HF_DEVICE void normalise(int tile) const {
    shared_.y_squares_arrived[tile & 1][warp_].wait(tile >> 1);
    if (C::kSavesYDots && gpu::warp_any(owns(token_in_tile()))) {
      const int token = block_.token(tile, token_in_tile());
      __syncwarp();  // Other lanes have stored zeros there.
      DotsWithY::save_if(
          lane() < kStreams && owns(token_in_tile()) && block_.exists(token),
          sum_of_groups(shared_.reduce.y_dots[tile & 1][token_in_tile()][lane() % kStreams]),
          params().saved.template as<float>() + std::int64_t{token} * kSums);
    }
    const float squares = sum_of_groups(shared_.reduce.y_squares[tile & 1][token_in_tile()]);
    const float factor = inverse_rms(squares, block_.params.width, params().out_norm_eps);
    store_y(tile, [&](int column) {
      float weights[kCount];
      gpu::load_floats<4>(weights, shared_.norm_weights + column);
      return normalised_vector(Vector{pending_y(column)}, factor, weights);
    });
  }

  const Block<C>& block_;
  SharedStorage<C>& shared_;
  int warp_;
};

}  // namespace hyperfuse::mhc::sm90
