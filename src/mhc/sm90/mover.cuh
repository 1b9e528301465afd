// A mover warp takes two tokens of every tile, a half-warp each, from loading to storing.
#pragma once

#include "mhc/columns.cuh"
#include "mhc/sm90/exchange.cuh"
#include "ptx/tma.cuh"

namespace hyperfuse::mhc::sm90 {

template <class C>
class Mover {
  using T = typename C::T;

 public:
  HF_DEVICE Mover(const Block<C>& block, int mover) : block_(block), mover_(mover) {}

  HF_DEVICE void run() const {
    HF_NO_UNROLL
    for (int tile = 0; tile < C::kStages && block_.has_tile(tile); ++tile) load(tile, tile);
    const Exchange<C> exchange(block_, mover_);
    ptx::RingCursor<C::kStages> arriving;
    ptx::RingCursor<C::kStages> leaving;

    // Tile i + 1 is projected, and tile i's sums cross the cluster, while tile i - 1 is collapsed.
    int tile = -1;
    HF_NO_UNROLL
    for (; block_.has_tile(tile - 1); ++tile) {
      if (block_.has_tile(tile + 1)) {
        block_.shared.loaded[arriving.slot][mover_].wait(arriving.lap);
        if constexpr (C::kPost) mix(block_.shared.stages[arriving.slot]);
if (C::kPost || arriving.lap == 0) clear_missing_columns(block_.shared.stages[arriving.slot]);
        block_.shared.ready[(tile + 1) & 1].arrive_for_warp();
        arriving.advance();
      }
      float gate[kStreams];
      if (tile > 0) exchange.receive(tile - 1, gate);
      if (!block_.has_tile(tile)) {
        ptx::named_arrive(kSumsWritten, kThreads);
      } else if (tile >= 0) {
        exchange.send(tile);
      }
      if (tile > 0) {
        finish(tile - 1, block_.shared.stages[leaving.slot], gate, exchange);
        if (block_.has_tile(tile - 1 + C::kStages)) load(tile - 1 + C::kStages, leaving.slot);
        leaving.advance();
      }
    }
    if (step().norm_weight) normalise(tile - 2, exchange);
  }

 private:
  static constexpr int kCount = gpu::kFullVector<T>;
  using Vector = gpu::Vector<T, kCount>;

  HF_DEVICE const Step& step() const { return block_.params.step; }

  // Calls body(column) for this lane's vectors of the group, and perhaps some past its end.
  template <int kVector, class Body>
  HF_DEVICE void for_vectors(Body body) const {
const int first = gpu::opaque(half_lane()) * kVector;
    HF_UNROLL
    for (int skip = 0; skip < kMaxGroupColumns; skip += kHalfWarp * kVector) {
      // Only the last rounds are worth a branch, which keeps them from overlapping.
      if (skip > kMaxGroupColumns / 2 && skip >= block_.columns) break;
      body(first + skip);
    }
  }

  HF_DEVICE void load(int tile, int slot) const {
    const Params& params = block_.params;
    Stage<C>& stage = block_.shared.stages[slot];
    ptx::Barrier& loaded = block_.shared.loaded[slot][mover_];
    const int place = 2 * mover_;
    const int first = block_.token(tile, place);
    const int tokens = max(min(params.tokens - first, 2), 0);
    const int bytes = block_.row_bytes();
    const T* x = (C::kPost ? params.previous.x : step().x).template as<T>() + block_.offset(first * kStreams);
    const auto load_coefficients = [&]<int kFloats>(float (&target)[kTokensPerTile][kFloats], In source) {
      ptx::load_bytes(target[place], source.as<float>() + std::int64_t{first} * kFloats, tokens * sizeof(target[0]), loaded);
    };
    const int coefficient_bytes = (C::kPost ? sizeof(stage.post[0]) + sizeof(stage.comb[0]) : 0) +
                                  (step().given_gate ? sizeof(stage.given_gate[0]) : 0);
    __syncwarp();
    if (ptx::elect_one()) {
      loaded.arrive_expecting(tokens * (C::kTokenRows * bytes + coefficient_bytes));
      HF_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (i >= tokens) break;
        HF_UNROLL
        for (int row = 0; row < C::kTokenRows; ++row) {
          const T* source = row < kStreams ? x + (i * kStreams + row) * params.width
                                           : params.previous.h.as<T>() + block_.offset(first + i);
          ptx::load_bytes(&stage.rows[place + i][row * kMaxGroupColumns], source, bytes, loaded);
        }
      }
      if (C::kPost && tokens > 0) {
        load_coefficients(stage.post, params.previous.post);
        load_coefficients(stage.comb, params.previous.comb);
      }
      if (step().given_gate && tokens > 0) load_coefficients(stage.given_gate, step().given_gate);
    }
    __syncwarp();
  }

  // `post`, in place. Short vectors leave registers for its 20 coefficients.
  HF_DEVICE void mix(Stage<C>& stage) const {
    constexpr int kShort = kCount / 2;
    const int place = place_of(mover_);
    const MixWeights<kStreams> weights(stage.post[place], stage.comb[place]);
    for_vectors<kShort>([&](int column) {
      T* x = stage.rows[place] + column;
      const auto x_new = StreamVectors<kStreams, T, kShort>(x, kMaxGroupColumns).mix(weights, gpu::load<kShort>(x + kStreams * kMaxGroupColumns));
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        *reinterpret_cast<gpu::Vector<T, kShort>*>(x + j * kMaxGroupColumns) = x_new.streams[j];
      }
    });
  }

  // The last group may end inside a slice. Its weights there are 0, but 0 times a stale NaN is not.
  HF_DEVICE void clear_missing_columns(Stage<C>& stage) const {
    const int end = 2 * block_.params.slicing.slice_columns;
    if (block_.columns == end) return;
    __syncwarp();
    HF_NO_UNROLL
    for (int column = block_.columns + half_lane() * kCount; column < end; column += kHalfWarp * kCount) {
      HF_UNROLL
      for (int j = 0; j < kStreams; ++j) {
        reinterpret_cast<uint4&>(stage.rows[place_of(mover_)][j * kMaxGroupColumns + column]) = {};
      }
    }
  }

  HF_DEVICE void store_y(int tile, int column, const Vector& y) const {
    const int token = block_.token(tile, place_of(mover_));
    gpu::store_if(block_.exists(token) && column < block_.columns, step().y.template as<T>() + block_.offset(token) + column, y);
  }

  HF_DEVICE Vector& waiting_y(int column) const {
    return reinterpret_cast<Vector&>(block_.shared.y[place_of(mover_)][column]);
  }

  HF_DEVICE void finish(int tile, const Stage<C>& stage, float (&gate)[kStreams], const Exchange<C>& exchange) const {
    const int place = place_of(mover_);
    if (step().given_gate) gpu::load_floats<4>(gate, stage.given_gate[place]);
    const auto collapse = [&](int column) {
      return StreamVectors<kStreams, T, kCount>(stage.rows[place] + column, kMaxGroupColumns).collapse(gate);
    };
    if (!step().norm_weight) {
      return for_vectors<kCount>([&](int column) { store_y(tile, column, collapse(column)); });
    }

    // y waits a turn while its squares cross the cluster.
    if (tile > 0) normalise(tile - 1, exchange);
    float squares = 0;
    for_vectors<kCount>([&](int column) {
      const Vector y = column < block_.columns ? collapse(column) : Vector{};
      gpu::add_products(squares, y, y);
      waiting_y(column) = y;
    });
    exchange.send_y_squares(tile, squares);
  }

  HF_DEVICE void normalise(int tile, const Exchange<C>& exchange) const {
    const float factor = inverse_rms(exchange.receive_y_squares(tile), step().width, step().out_norm_eps);
    for_vectors<kCount>([&](int column) {
      const int weight_column = block_.first_column + (column < block_.columns ? column : 0);
      store_y(tile, column, normalised_vector(step(), waiting_y(column), factor, weight_column));
    });
  }

  const Block<C>& block_;
  int mover_;
};

}  // namespace hyperfuse::mhc::sm90
