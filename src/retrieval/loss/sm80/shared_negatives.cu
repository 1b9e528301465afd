// Shared negatives on the tensor cores. This is attention whose keys and values are both the
// negatives' rows. In the forward a block has kBlockM queries, and in the backward as many
// negatives.
//
// The registers hold sums for kSlice columns, so wider rows take several blocks, each of which
// computes the scores.
#include "math/functions.hpp"
#include "retrieval/common/gpu/mainloop.cuh"
#include "retrieval/loss/sm80/launchers.hpp"
#include "retrieval/loss/sm80/team.cuh"

namespace hyperfuse::retrieval::sm80 {
namespace {

using gpu::column_of, gpu::half_of;

template <class Operand>
constexpr int kSlice = Operand::kNeedsShortChains ? 128 : 256;
constexpr int kScores = kSharedTile / 2;  // A lane's share of a tile.
constexpr int kStages = 4;
static_assert(kSharedTile == kBlockM);

// A negative's score is `scale` times its dot product, less `offset`. For a query in the backward,
// a term's gradient is `scale` exp(score - `offset`). A pair with equal ids is left out.
struct alignas(16) Side {
  std::int64_t id = 0;
  float scale = 0, offset = INFINITY;
};

// A bad value gets the scale NaN, which reaches every row that counts.
template <class Team>
__global__ void __launch_bounds__(kThreads, Team::kResidentBlocks)
    describe_negatives_kernel(const __grid_constant__ LossParams params, Side* negatives,
                              const ErrorSink errors) {
  const Team team(params.width);
  const std::int64_t j = team.index_in_grid();
  ptx::pdl_wait_and_trigger();
  const std::int64_t item = j < params.negatives ? params.negative(0, j) : kNoItem;
  typename Team::Values row;
  team.read(row, params.table, item, params.normalize && params.is_item(item));
  const float scale = team.scale_of(params, row);
  if (team.lane > 0 || j >= params.negatives) return;
  if (errors.slot != nullptr) errors.report(params.bad_negative(0, j));
  negatives[j] = params.is_item(item)
                     ? Side{params.id_of(item), scale, params.log_q_of<float>(item)}
                     : Side{INT64_MIN, NAN, 0};
}

HF_DEVICE int table_row_of(const LossParams& params, std::int64_t j) {
  const std::int64_t item = j < params.negatives ? params.negative(0, j) : kNoItem;
  return params.is_item(item) ? static_cast<int>(item) : kNoItem;
}

HF_DEVICE Side describe_query(const LossBackwardParams& params, int row) {
  const float gradient = row == kNoItem ? 0 : params.row_gradient<float>(row);
  if (gradient == 0) return {};
  const Softmax<float> softmax = params.saved<float>().softmaxes[row];
  return {params.targets[row], gradient * params.inverse_temperature.as<float>() * softmax.factor,
          softmax.maximum};
}

HF_DEVICE int first_row_of_lane() {
  return gpu::warp_index() * gpu::kWarpRows + gpu::first_lane_row();
}

template <class Operand>
struct SharedStorage {
  Mainloop<Operand, kSharedTile, kStages> mainloop;
  Side sides[kStages][kSharedTile];  // Of the N tiles, in turn.
};

// A warp's sums of the N tiles' rows, for one slice of the columns.
template <class Operand>
class Attention {
  using Loop = Mainloop<Operand, kSharedTile, kStages>;
  static constexpr int kChunks = kSlice<Operand> / Loop::kChunk;
  static constexpr int kChunkSums = Loop::kChunk / 2;

 public:
  HF_DEVICE Attention(int width, int slice) : width_(width), first_chunk_(slice * kChunks) {}

  // activate(the dot products, the tile's sides from the lane's first column) turns those into the
  // weights of the N rows. `side_of` and `n_row` take a tile and a row in it.
  HF_DEVICE void run(int tiles, const Matrix& m, const auto& m_row, const Matrix& n,
                     const auto& n_row, const auto& side_of, const auto& activate) {
    extern __shared__ __align__(kAlignment) std::byte memory[];
    auto& shared = *reinterpret_cast<SharedStorage<Operand>*>(memory);
    Loop& loop = shared.mainloop;
    const int chunks = ceil_div(width_, Loop::kChunk);
    float scores[kScores];
    // Finding a row reads memory, so it is done once for all of its chunks.
    constexpr int kPasses = kSharedTile / Loop::kRowsAtOnce;
    int m_rows[kPasses];
    int n_rows[kPasses];
    HF_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) m_rows[pass] = m_row(Loop::row_in_pass(pass));
    Loop::run(
        tiles, chunks + min(chunks - first_chunk_, kChunks),
        [&](int tile, int step, int stage) {
          if (step == 0) {
            HF_UNROLL
            for (int pass = 0; pass < kPasses; ++pass)
              n_rows[pass] = n_row(tile, Loop::row_in_pass(pass));
          }
          if (step < chunks)
            Loop::load(loop.m[stage], m, width_, step, [&](int pass, int) { return m_rows[pass]; });
          Loop::load(loop.n[stage], n, width_, step < chunks ? step : first_chunk_ + step - chunks,
                     [&](int pass, int) { return n_rows[pass]; });
          if (step == 0 && threadIdx.x < kSharedTile)
            shared.sides[tile % kStages][threadIdx.x] =
                side_of(tile, static_cast<int>(threadIdx.x));
        },
        [&](int tile, int step, int stage) {
          HF_UNROLL
          for (float& score : scores) score = step == 0 ? 0 : score;
          if (step < chunks) loop.multiply(scores, width_, step, stage);
          if (step == chunks - 1)
            activate(scores, shared.sides[tile % kStages] + gpu::first_lane_column());
          HF_UNROLL
          for (int chunk = 0; chunk < kChunks; ++chunk) {
            if (step != chunks + chunk) continue;
            // Half of the tile at a time, or its values would not fit in the registers.
            HF_UNROLL
            for (int row = 0; row < kSharedTile; row += kSharedTile / 2) {
              if (row > 0) gpu::scheduling_barrier(chunk);
              gpu::sm80::gemm_pv<Operand>(
                  sums_[chunk], *reinterpret_cast<float (*)[kScores / 2]>(scores + row / 2),
                  loop.n[stage].template part<kSharedTile / 2>(row));
            }
          }
        });
  }

  HF_DEVICE void rescale(const float (&factors)[2]) {
    HF_UNROLL
    for (auto& chunk : sums_) {
      HF_UNROLL
      for (int i = 0; i < kChunkSums; ++i) chunk[i] *= factors[half_of(i)];
    }
  }

  // Stores the block's rows from `first` on, of which `rows` exist.
  template <class T>
  HF_DEVICE void store(T* first, std::int64_t rows) const {
    const int row = first_row_of_lane();
    const int first_column = first_chunk_ * Loop::kChunk + gpu::first_lane_column();
    HF_UNROLL
    for (int i = 0; i < kChunks * kChunkSums; ++i) {
      const int column = first_column + column_of(i);
      if (row + 8 * half_of(i) < rows && column < width_)
        first[(row + 8 * half_of(i)) * width_ + column] =
            static_cast<T>(sums_[i / kChunkSums][i % kChunkSums]);
    }
  }

 private:
  int width_, first_chunk_;
  float sums_[kChunks][kChunkSums] = {};
};

template <class Operand>
__global__ void __launch_bounds__(kMainloopThreads, 1)
    forward_kernel(const __grid_constant__ LossParams params, const Side* negatives) {
  const int slices = ceil_div(params.width, kSlice<Operand>);
  const int slice = static_cast<int>(blockIdx.x) % slices;
  const int first = static_cast<int>(blockIdx.x) / slices * kBlockM;
  const int row = first + first_row_of_lane();
  ptx::pdl_wait_and_trigger();
  const std::int64_t targets[2] = {params.targets[min(row, params.queries - 1)],
                                   params.targets[min(row + 8, params.queries - 1)]};
  float maxima[2] = {kNoMaximum<float>, kNoMaximum<float>};
  float sums[2] = {};
  Attention<Operand> attention(params.width, slice);
  const auto negative_at = [](int tile, int i) { return std::int64_t{tile} * kSharedTile + i; };
  attention.run(
      static_cast<int>(ceil_div<std::int64_t>(params.negatives, kSharedTile)), params.query,
      [&](int i) { return first + i < params.queries ? first + i : kNoItem; }, params.table,
      [&](int tile, int i) { return table_row_of(params, negative_at(tile, i)); },
      [&](int tile, int i) {
        return negative_at(tile, i) < params.negatives ? negatives[negative_at(tile, i)] : Side{};
      },
      [&](float (&scores)[kScores], const Side* sides) {
        float raised[2] = {maxima[0], maxima[1]};
        HF_UNROLL
        for (int i = 0; i < kScores; ++i) {
          const Side& side = sides[column_of(i)];
          scores[i] = side.id == targets[half_of(i)] ? -INFINITY
                                                     : fmaf(scores[i], side.scale, -side.offset);
          raised[half_of(i)] = fmaxf(raised[half_of(i)], scores[i]);
        }
        float kept[2];
        HF_UNROLL
        for (int half = 0; half < 2; ++half) {
          raised[half] = fmaxf(raised[half], __shfl_xor_sync(gpu::kAllLanes, raised[half], 1));
          raised[half] = fmaxf(raised[half], __shfl_xor_sync(gpu::kAllLanes, raised[half], 2));
          kept[half] = math::exp(maxima[half] - raised[half]);
          maxima[half] = raised[half];
        }
        if (gpu::warp_any(kept[0] != 1 || kept[1] != 1)) attention.rescale(kept);
        float added[2] = {};
        HF_UNROLL
        for (int i = 0; i < kScores; ++i) {
          const float term = math::exp(scores[i] - maxima[half_of(i)]);
          added[half_of(i)] += term;
          scores[i] = term * sides[column_of(i)].scale;
        }
        HF_UNROLL
        for (int half = 0; half < 2; ++half) sums[half] = fmaf(sums[half], kept[half], added[half]);
      });
  const Saved<float> saved = params.saved<float>();
  attention.store(saved.directions + std::int64_t{first} * params.width, params.queries - first);
  HF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float sum = gpu::warp_reduce_sum<4>(sums[half]);
    if (slice == 0 && gpu::first_lane_column() == 0 && row + 8 * half < params.queries)
      saved.softmaxes[row + 8 * half] = {maxima[half], sum, 0};
  }
}

template <class Operand>
__global__ void __launch_bounds__(kMainloopThreads, 1)
    backward_kernel(const __grid_constant__ LossBackwardParams params, const Side* negatives,
                    const Terms terms, int parts) {
  const int slices = ceil_div(params.width, kSlice<Operand>);
  const int slice = static_cast<int>(blockIdx.x) % slices;
  const int part = static_cast<int>(blockIdx.x) / slices % parts;
  const std::int64_t first = std::int64_t{blockIdx.x} / (slices * parts) * kBlockM;
  const std::int64_t rows = params.negatives - first;
  ptx::pdl_wait_and_trigger();
  const int row = first_row_of_lane();
  const Side own[2] = {row < rows ? negatives[first + row] : Side{},
                       row + 8 < rows ? negatives[first + row + 8] : Side{}};
  // The parts take the tiles of queries in turn.
  const auto query_at = [&](int tile, int i) {
    const int query = (tile * parts + part) * kSharedTile + i;
    return query < params.queries && params.row_gradient<float>(query) != 0 ? query : kNoItem;
  };
  Attention<Operand> attention(params.width, slice);
  attention.run(
      ceil_div(ceil_div(params.queries, kSharedTile) - part, parts), params.table,
      [&](int i) { return table_row_of(params, first + i); },
      sizeof(typename Operand::Element) == 4 ? params.wide_query : params.query, query_at,
      [&](int tile, int i) { return describe_query(params, query_at(tile, i)); },
      [&](float (&scores)[kScores], const Side* sides) {
        HF_UNROLL
        for (int i = 0; i < kScores; ++i) {
          const Side& query = sides[column_of(i)];
          const Side& negative = own[half_of(i)];
          const float score = fmaf(scores[i], negative.scale, -negative.offset);
          scores[i] = query.id == negative.id || query.scale == 0
                          ? 0
                          : query.scale * math::exp(score - query.offset);
        }
      });
  if (terms.shared_sums == nullptr) {
    return gpu::with_entry_type<false>(params.table.dtype, [&]<class T>() {
      attention.store(params.grad_table.as<T>() + first * params.width, rows);
    });
  }
  const std::int64_t start = std::int64_t{part} * params.negatives + first;
  attention.store(terms.shared_sums + start * params.width, rows);
  if (slice > 0 || threadIdx.x >= min(rows, std::int64_t{kBlockM})) return;
  const std::int64_t place = params.queries + start + threadIdx.x;
  const int item = table_row_of(params, first + threadIdx.x);
  terms.items[place] = item == kNoItem ? params.items : item;
  terms.values[place] = {static_cast<std::uint32_t>(place), 1};
}

const Side* describe_negatives(const LossParams& params, ErrorSink errors, Call& call) {
  Side* negatives = call.scratch<Side>(params.negatives);
  if (negatives == nullptr) return nullptr;
  with_team(params, [&]<class Team>() {
    Team::launch_for(params.negatives, params.width)
        .enqueue(call, describe_negatives_kernel<Team>, params, negatives, errors);
  });
  return negatives;
}

// fp16 is multiplied as tf32, which holds it exactly, since the weights of the rows need fp32's
// range.
template <class Body>
void with_launch(const LossParams& params, std::int64_t m_tiles, Body body) {
  with_operand<gpu::sm80::Tf32OperandA, gpu::sm80::OperandA<float>>(params, [&]<class Operand>() {
    body.template operator()<Operand>(
        gpu::Launch{.blocks = m_tiles * ceil_div(params.width, kSlice<Operand>),
                    .threads = kMainloopThreads,
                    .shared_bytes = sizeof(SharedStorage<Operand>)});
  });
}

}  // namespace

void attend_shared_negatives(const LossForwardParams& params, Call& call) {
  const Side* negatives = describe_negatives(params, call.error_sink(reject_value), call);
  with_launch(params, ceil_div(params.queries, kBlockM), [&]<class Operand>(gpu::Launch launch) {
    launch.enqueue(call, forward_kernel<Operand>, params, negatives);
  });
}

void sum_shared_negatives(const LossBackwardParams& params, const Terms& terms, Call& call) {
  const Side* negatives = describe_negatives(params, {}, call);
  const int parts = params.query_parts();
  with_launch(params, ceil_div<std::int64_t>(params.negatives, kBlockM) * parts,
              [&]<class Operand>(gpu::Launch launch) {
                launch.enqueue(call, backward_kernel<Operand>, params, negatives, terms, parts);
              });
}

}  // namespace hyperfuse::retrieval::sm80
