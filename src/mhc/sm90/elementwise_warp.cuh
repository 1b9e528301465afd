// A mixer warp does the column-wise arithmetic for two tokens of every tile, a half-warp each.
#pragma once

#include "mhc/gpu/columns.cuh"
#include "mhc/sm90/cluster_reduce.cuh"
#include "mhc/sm90/tma_copies.cuh"

namespace hyperfuse::mhc::sm90 {

template <class C>
class Mixer {
  using T = typename C::T;

 public:
  HF_DEVICE Mixer(const Block<C>& block, int mixer)
      : block_(block), shared_(block.shared), mixer_(mixer) {}

  HF_DEVICE void run() const {
    if (step().norm_weight) stage_norm_weights();
    if constexpr (C::kPost) mix(0);
    int tile = 0;
    HF_NO_UNROLL
    for (; block_.has_tile(tile); ++tile) {
      if constexpr (C::kPost) {
        if (block_.has_tile(tile + 1)) mix(tile + 1);
      }
      if (step().norm_weight && tile > 0) normalise(tile - 1);
      receive_sums(block_, tile, mixer_, place());
      collapse(tile);
      if constexpr (C::kPost) {
        shared_.collapsed[C::slot(tile)][mixer_].arrive_for_warp();
      } else {
        __syncwarp();
        if (!block_.has_tile(tile + C::kStages)) continue;
        load_token(block_, tile + C::kStages, 2 * mixer_);
        load_token(block_, tile + C::kStages, 2 * mixer_ + 1);
      }
    }
    if (step().norm_weight) normalise(tile - 1);
  }

 private:
  static constexpr int kLanes = gpu::kWarpSize / 2;
  static constexpr int kCount = gpu::kFullVector<T>;
  using Vector = gpu::Vector<T, kCount>;

  HF_DEVICE const Step& step() const { return block_.params.step; }
  static HF_DEVICE int lane() { return gpu::lane_index() % kLanes; }
  HF_DEVICE int place() const { return 2 * mixer_ + gpu::lane_index() / kLanes; }

  // Calls body(column) for this lane's vectors of the group, and perhaps some past its end.
  template <int kVector, class Body>
  HF_DEVICE void for_vectors(Body body) const {
    const int first = lane() * kVector;
    HF_UNROLL
    for (int skip = 0; skip < kMaxGroupColumns; skip += kLanes * kVector) {
      // Only the last rounds are worth a branch, which keeps them from overlapping.
      if (skip > kMaxGroupColumns / 2 && skip >= block_.columns) break;
      body(first + skip);
    }
  }

  // `post`, in place. Short vectors leave registers for its 20 coefficients.
  HF_DEVICE void mix(int tile) const {
    constexpr int kShort = kCount / 2;
    Stage<C>& stage = shared_.stages[C::slot(tile)];
    shared_.loaded[C::slot(tile)].wait(C::lap(tile));
    const MixWeights<kStreams> weights(stage.post[place()], stage.comb[place()]);
    for_vectors<kShort>([&](int column) {
      T* x = stage.rows[place()] + column;
      const auto x_new = StreamVectors<kStreams, T, kShort>(x, kMaxGroupColumns)
                             .mix(weights, gpu::load<kShort>(x + kStreams * kMaxGroupColumns));
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        *reinterpret_cast<gpu::Vector<T, kShort>*>(x + j * kMaxGroupColumns) = x_new.streams[j];
      }
    });
    __syncwarp();
    clear_missing_columns(block_, stage, place(), lane(), kLanes);
    shared_.mixed[C::slot(tile)].arrive_for_warp();
  }

  // Calls make(column) for this lane's vectors of y, and stores them.
  template <class Make>
  HF_DEVICE void store_y(int tile, Make make) const {
    const int token = block_.token(tile, place());
    const int columns = block_.exists(token) ? block_.columns : 0;
    T* y = step().y.template as<T>() + block_.offset(token);
    for_vectors<kCount>(
        [&](int column) { gpu::store_if(column < columns, y + column, make(column)); });
  }

  HF_DEVICE Vector& waiting_y(int column) const {
    return reinterpret_cast<Vector&>(shared_.y[place()][column]);
  }

  HF_DEVICE void collapse(int tile) const {
    const Stage<C>& stage = shared_.stages[C::slot(tile)];
    float gate[kStreams];
    gpu::load_floats<4>(gate, stage.gate[place()]);
    const auto y_at = [&](int column) {
      return StreamVectors<kStreams, T, kCount>(stage.rows[place()] + column, kMaxGroupColumns)
          .collapse(gate);
    };
    if (!step().norm_weight) return store_y(tile, y_at);

    // y waits a turn while its squares cross the cluster.
    float squares = 0;
    for_vectors<kCount>([&](int column) {
      const Vector y = waiting_y(column) = y_at(column);
      float more = squares;
      gpu::add_products(more, y, y);
      if (column < block_.columns) squares = more;
    });
    squares = gpu::lanes_sum<kLanes>(squares);
    const int groups = block_.params.slicing.groups;
    ptx::Barrier& arrived = shared_.y_squares_arrived[tile & 1][mixer_];
    if (ptx::elect_one()) arrived.arrive_expecting(2 * groups * static_cast<int>(sizeof(float)));
    if (lane() < groups)
      ptx::send(lane(), &shared_.received.y_squares[tile & 1][place()][block_.rank], squares,
                arrived);
  }

  HF_DEVICE void stage_norm_weights() const {
    static_assert(4 * kMixerThreads == kMaxGroupColumns);
    const int column = 4 * (mixer_ * gpu::kWarpSize + gpu::lane_index());
    float weights[4] = {};
    if (column < block_.columns)
      load_norm_weights<T>(step(), block_.first_column + column, weights);
    reinterpret_cast<gpu::Vector<float, 4>&>(shared_.norm_weights[column]) =
        gpu::Vector<float, 4>::rounded(weights);
    ptx::named_wait(kMixersMet, kMixerThreads);
  }

  HF_DEVICE void normalise(int tile) const {
    shared_.y_squares_arrived[tile & 1][mixer_].wait(tile >> 1);
    float parts[kMaxCluster];
    gpu::load_floats<4>(parts, shared_.received.y_squares[tile & 1][place()]);
    float squares = 0;
    HF_UNROLL
    for (int i = 0; i < kMaxCluster; ++i) squares += parts[i];
    const float factor = inverse_rms(squares, block_.params.width, step().out_norm_eps);
    store_y(tile, [&](int column) {
      float weights[kCount];
      gpu::load_floats<4>(weights, shared_.norm_weights + column);
      return normalised_vector(Vector{waiting_y(column)}, factor, weights);
    });
  }

  const Block<C>& block_;
  Shared<C>& shared_;
  int mixer_;
};

}  // namespace hyperfuse::mhc::sm90
