// `top_k` on a GPU, in the rounds that gpu/scan.hpp describes.
#include <algorithm>
#include <bit>

#include "retrieval/common/gpu/mainloop.cuh"
#include "retrieval/top_k/gpu/epilogue.cuh"
#include "retrieval/top_k/sm80/selection.cuh"

namespace hyperfuse::retrieval::sm80 {
namespace {

constexpr int kMostThreads = 1024;

__global__ void __launch_bounds__(kMostThreads)
    select_kernel(const __grid_constant__ SelectionParams params) {
  __shared__ Selection selection;
  ptx::pdl_wait_and_trigger();
  selection.run(params, static_cast<int>(blockIdx.x));
}

template <class Operand>
struct RescanStorage {
  Mainloop<Operand, kTileItems> mainloop;
  Filter<kMainloopThreads>::Storage filter;
  Selection selection;
};

// A table can be arranged so that a round overflows a query's list. One block then scans the whole
// table for that query again, and selects whenever the list is nearly full.
template <class Operand>
__global__ void __launch_bounds__(kMainloopThreads, 1)
    rescan_kernel(const __grid_constant__ SelectionParams params, int tiles) {
  extern __shared__ __align__(kAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<RescanStorage<Operand>*>(memory);
  const Scan& scan = params.scan;
  const auto query = static_cast<int>(blockIdx.x);
  const auto capacity = static_cast<unsigned>(scan.capacity);
  QueryState& state = scan.states[query];
  ptx::pdl_wait_and_trigger();
  if (state.has_overflowed == 0 && state.count <= capacity) return;
  __syncthreads();
  if (threadIdx.x == 0) state.count = state.kept = 0;
  const bool has_query = threadIdx.x < 4;  // It is the tile's first row.
  Filter<kMainloopThreads> filter(scan, shared.filter, query, has_query ? query + 1 : 0);
  shared.mainloop.score(
      scan.embeddings, tiles, [&](int i) { return i == 0 ? query : kNoItem; },
      [&](int tile) { return rows_from(tile * kTileItems, scan.embeddings.items); },
      [&](int tile, const float (&scores)[kLaneScores]) {
        filter.add(scores, tile * kTileItems);
        filter.finish();
        __syncthreads();
        if (*static_cast<volatile unsigned*>(&state.count) + kTileItems <= capacity) return;
        shared.selection.run(params, query);
        if (has_query) filter.raise_first(state.threshold);
      });
}

// The last selection, and a bitonic sort of `size` keys in shared memory.
__global__ void __launch_bounds__(kMostThreads, 1)
    finish_kernel(const __grid_constant__ SelectionParams params, int size,
                  const QueryState* of_offsets, float* scores, std::int64_t* rows) {
  extern __shared__ Key sorted[];
  __shared__ Selection selection;
  const auto query = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  ptx::pdl_wait_and_trigger();
  const int kept = selection.run(params, query);
  for (int i = thread; i < size; i += threads)
    sorted[i] = i < kept ? params.scan.candidates_of(query)[i] : 0;
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      __syncthreads();
      for (int pair = thread; pair < size / 2; pair += threads) {
        const int i = 2 * pair - (pair & (distance - 1));
        const Key first = sorted[i];
        const Key second = sorted[i + distance];
        if ((first < second) != ((i & run) == 0)) continue;
        sorted[i] = second;
        sorted[i + distance] = first;
      }
    }
  }
  __syncthreads();
  const bool is_void = params.scan.states[query].is_void + of_offsets->is_void != 0;
  for (int i = thread; i < params.k; i += threads) {
    const std::int64_t place = std::int64_t{query} * params.k + i;
    scores[place] = is_void ? NAN : score_of(sorted[i]);
    rows[place] = is_void || sorted[i] == 0 ? kNoItem : std::int64_t{item_of(sorted[i])};
  }
}

struct Rounds {
  int growth;        // From the tiles so far to those after the next round.
  int capacity;      // Of a query's list.
  int first_stride;  // The first round lists every score, so all its tiles fit.
};

// A round lists about `growth` k scores, or in a sorted table as many whole tiles. A list has room
// for twice that, and for the excluded items.
Rounds rounds_for(const TopKParams& params) {
  constexpr int kMostExcluded = 1 << 20;
  const int growth = params.queries <= 64 ? 32 : 8;  // With few queries, the launches cost more.
  const int tiles = tiles_of(params);
  const int room = 2 * growth * (params.k + kTileItems);
  const std::int64_t excluded =
      std::min<std::int64_t>(params.exclude.count / params.queries, kMostExcluded);
  const auto capacity =
      static_cast<int>(std::clamp<std::int64_t>(params.items, 1, room + excluded));
  int stride = 1;
  while (capacity < params.items && ceil_div(tiles, stride) > room / kTileItems) stride *= growth;
  return {growth, capacity, stride};
}

void search_batch(const TopKParams& params, const Rounds& rounds, SelectionParams selection,
                  const QueryState* of_offsets, Call& call) {
  Scan& scan = selection.scan;
  const int queries = scan.embeddings.queries;
  const int tiles = tiles_of(params);
  gpu::Launch launch{
      .blocks = queries,
      .threads = queries <= 2 * gpu::multiprocessors(call.device()) ? kMostThreads : 256};
  int scanned = 0;
  for (int stride = rounds.first_stride; stride > 0; stride /= rounds.growth) {
    scan.round = {stride, scanned == 0 ? 0 : rounds.growth, ceil_div(tiles, stride) - scanned};
    scanned += scan.round.tiles;
    enqueue_scan(scan, call);
    if (stride > 1) launch.enqueue(call, select_kernel, selection);
  }
  if (rounds.first_stride > 1) {
    with_operand(params, [&]<class Operand>() {
      gpu::Launch{.blocks = queries,
                  .threads = kMainloopThreads,
                  .shared_bytes = sizeof(RescanStorage<Operand>)}
          .enqueue(call, rescan_kernel<Operand>, selection, tiles);
    });
  }
  const auto size = static_cast<int>(std::bit_ceil<unsigned>(params.k));
  selection.most = size;
  launch.shared_bytes = size * static_cast<int>(sizeof(Key));
  const std::int64_t first = std::int64_t{selection.first_query} * params.k;
  launch.enqueue(call, finish_kernel, selection, size, of_offsets,
                 params.scores.as<float>() + first, params.rows + first);
}

}  // namespace

void run(const TopKParams& params, Call& call) {
  constexpr int kMostCandidates = 8 << 20;  // Further queries wait for the next batch.
  constexpr int kBatchUnit = 128;
  const Rounds rounds = rounds_for(params);
  const Search search = begin_search(params, false, call);
  const int fitting = std::max(kMostCandidates / rounds.capacity, 1);
  const int batch =
      std::min(fitting < kBatchUnit / 2 ? fitting : std::max(fitting / kBatchUnit, 1) * kBatchUnit,
               params.queries);
  Key* candidates = call.scratch<Key>(std::int64_t{batch} * rounds.capacity);
  for (int first = 0; first < params.queries; first += batch) {
    Embeddings embeddings = params;
    Matrix& query = embeddings.query;
    query.first.address = query.first.as<std::byte>() + first * query.stride * size_of(query.dtype);
    embeddings.queries = std::min(batch, params.queries - first);
    search_batch(params, rounds,
                 {.scan = {embeddings, {}, search.states + first, candidates, rounds.capacity},
                  .excluded = search.excluded,
                  .first_query = first,
                  .k = params.k,
                  .most = params.k + params.k / 8},
                 search.states + params.queries, call);
  }
}

}  // namespace hyperfuse::retrieval::sm80
