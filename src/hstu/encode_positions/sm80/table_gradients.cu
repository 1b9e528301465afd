// The tables' gradients, as params.hpp describes. A thread has one run of columns, of a chunk and
// then of a key.
#include "gpu/launch.cuh"
#include "gpu/sort.hpp"
#include "hstu/encode_positions/params.hpp"
#include "hstu/encode_positions/sm80/dropout.cuh"

namespace hyperfuse::hstu::sm80 {
namespace {

using gpu::kRun, gpu::Run;

constexpr int kThreads = 256;
constexpr int kChunk = TableGradientsParams::kChunk;
constexpr int kBatch = 4;  // A thread's loads in flight.

struct Terms {
  std::uint32_t* keys;
  std::int64_t* rows;
};

// The thread's chunk or key, and its columns. The slots' rows are padded to whole runs.
struct Place {
  int pitch;
  std::int64_t index;
  int column;

  HF_DEVICE explicit Place(int width) : pitch(round_up(width, kRun)) {
    const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
    index = thread / (pitch / kRun);
    column = static_cast<int>(thread % (pitch / kRun)) * kRun;
  }

  static gpu::Launch launch_for(std::int64_t count, int width) {
    return {.blocks = ceil_div(count * ceil_div(width, kRun), kThreads), .threads = kThreads};
  }
};

__global__ void __launch_bounds__(kThreads)
    list_terms_kernel(const __grid_constant__ TableGradientsParams params, const Terms terms) {
  const std::int64_t row = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::pdl_wait_and_trigger();
  if (row >= params.rows.positions.rows) return;
  BadValue reported;
  const TableRows found = params.rows.positions.of_row(row, reported);
  for (int table = 0; table < params.tables(); ++table) {
    terms.keys[row * params.tables() + table] = params.key_of(found, table);
    terms.rows[row * params.tables() + table] = row;
  }
}

template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kThreads)
    sum_chunks_kernel(const __grid_constant__ TableGradientsParams params, const Terms terms,
                      float* slots) {
  const EncodeParams& rows = params.rows;
  const Place place(rows.width);
  const auto none = static_cast<std::uint32_t>(params.keys());
  const std::int64_t end = min((place.index + 1) * kChunk, params.terms());
  ptx::pdl_wait_and_trigger();
  const std::uint64_t dropout_key = rows.dropout.key();
  float sums[kRun] = {};
  HF_NO_UNROLL
  for (std::int64_t first = place.index * kChunk; first < end; first += kBatch) {
    std::uint32_t keys[kBatch + 1];
    std::int64_t numbers[kBatch];
    Run<T> grads[kBatch];
    HF_UNROLL
    for (int n = 0; n <= kBatch; ++n) keys[n] = first + n < end ? terms.keys[first + n] : none;
    HF_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      numbers[n] = terms.rows[min(first + n, end - 1)];
      grads[n] = gpu::load_run<kIsWhole>(rows.x.at<T>(numbers[n]) + place.column,
                                         rows.width - place.column);
    }
    HF_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      if (keys[n] == none) return;
      float values[kRun];
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) values[i] = grads[n][i];
      drop(values, rows.dropout, dropout_key, numbers[n], place.column);
      HF_UNROLL
      for (int i = 0; i < kRun; ++i) sums[i] += values[i];
      if (keys[n + 1] == keys[n]) continue;
      gpu::store_run<true>(slots + (place.index + keys[n]) * place.pitch + place.column, kRun,
                           sums);
      HF_UNROLL
      for (float& sum : sums) sum = 0;
    }
  }
}

// The first term whose key is at least this one.
HF_DEVICE std::int64_t start_of(const Terms& terms, std::int64_t count, std::int64_t key) {
  std::int64_t first = 0;
  while (first < count) {
    const std::int64_t middle = (first + count) / 2;
    if (terms.keys[middle] < key) {
      first = middle + 1;
    } else {
      count = middle;
    }
  }
  return first;
}

template <class T, bool kIsWhole>
__global__ void __launch_bounds__(kThreads)
    sum_slots_kernel(const __grid_constant__ TableGradientsParams params, const Terms terms,
                     const float* slots) {
  const Place place(params.rows.width);
  const std::int64_t key = place.index;
  ptx::pdl_wait_and_trigger();
  if (key >= params.keys()) return;
  const Range64 own{start_of(terms, params.terms(), key), start_of(terms, params.terms(), key + 1)};
  const std::int64_t end = own.size() > 0 ? ceil_div(own.end, kChunk) : 0;
  float sums[kRun] = {};
  HF_NO_UNROLL
  for (std::int64_t chunk = own.begin / kChunk; chunk < end; chunk += kBatch) {
    Run<float> parts[kBatch];
    HF_UNROLL
    for (int n = 0; n < kBatch; ++n) {
      parts[n] = gpu::load_if<kRun>(chunk + n < end,
                                    slots + (chunk + n + key) * place.pitch + place.column);
    }
    HF_UNROLL
    for (int i = 0; i < kRun; ++i)
      sums[i] += (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]);
  }
  gpu::store_run<kIsWhole>(params.gradient_of<T>(static_cast<int>(key)) + place.column,
                           params.rows.width - place.column, sums);
}

}  // namespace

void run(const TableGradientsParams& params, Call& call) {
  const EncodeParams& rows = params.rows;
  const std::int64_t count = params.terms();
  const Terms unsorted{call.scratch<std::uint32_t>(count), call.scratch<std::int64_t>(count)};
  auto* slots = call.scratch<float>(params.slots() * round_up(rows.width, kRun));
  gpu::Launch{.blocks = ceil_div(rows.positions.rows, kThreads), .threads = kThreads}.enqueue(
      call, list_terms_kernel, params, unsorted);
  const gpu::PairSort sort({unsorted.keys, unsorted.rows}, count, params.keys(), call);
  call.enqueue([params, sort, slots](void* stream) {
    const EncodeParams& rows = params.rows;
    const gpu::Pairs pairs = sort.run(stream);
    const Terms terms{pairs.keys, static_cast<std::int64_t*>(pairs.values)};
    gpu::with_run_type(rows.dtype, gpu::has_whole_runs(rows.width, rows.dtype, rows.x),
                       [&]<class T, bool kIsWhole>() {
                         Place::launch_for(ceil_div(params.terms(), kChunk), rows.width)
                             .now(stream, sum_chunks_kernel<T, kIsWhole>, params, terms, slots);
                       });
    gpu::with_run_type(rows.table_dtype, rows.width % kRun == 0, [&]<class T, bool kIsWhole>() {
      Place::launch_for(params.keys(), rows.width)
          .now(stream, sum_slots_kernel<T, kIsWhole>, params, terms, slots);
    });
  });
}

}  // namespace hyperfuse::hstu::sm80
