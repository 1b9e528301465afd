#include "retrieval/top_k/sm80/search.cuh"

#include <algorithm>
#include <bit>

#include "retrieval/common/gpu/mainloop.cuh"
#include "retrieval/top_k/gpu/epilogue.cuh"

namespace hyperfuse::retrieval::sm80 {
namespace {

constexpr int kThreads = 256;

// A thread checks the offsets of one query, and adds one entry to the set.
__global__ void __launch_bounds__(kThreads)
    exclude_kernel(const __grid_constant__ SearchParams params, const Search search,
                   const ErrorSink errors) {
  const Exclusions& exclude = params.exclude;
  const std::int64_t entry = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::pdl_wait_and_trigger();
  const auto report = [&](const BadValue& found, int query) {
    if (found && atomicExch(&search.states[query].is_void, 1) == 0) errors.report(found);
  };
  if (entry < params.queries) report(exclude.bad_run(static_cast<int>(entry)), params.queries);
  if (entry >= exclude.count) return;
  const int query = exclude.offsets ? sequence_of(exclude.offsets, params.queries, entry)
                                    : static_cast<int>(entry / exclude.per_query);
  const std::int64_t item = exclude.items[entry];
  const bool is_used = exclude.of(query).holds({entry, entry + 1});
  if (is_used) report(params.bad_exclusion(entry), query);
  const bool is_new = is_used && params.is_item(item) && search.excluded.insert(query, item);
  if (search.distinct != nullptr)
    search.distinct[entry] = {query, is_new ? static_cast<int>(item) : kNoItem};
}

template <class Operand, class Epilogue>
struct SharedStorage {
  Mainloop<Operand, kTileItems> mainloop;
  typename Epilogue::Storage epilogue;
};

// As many as Hopper's shared memory holds, unless short chains take the registers.
template <class Operand>
constexpr int kResidentBlocks = Operand::kNeedsShortChains ? 2 : 3;

template <class Operand, class Epilogue>
__global__ void __launch_bounds__(kMainloopThreads, kResidentBlocks<Operand>)
    scan_kernel(const __grid_constant__ Scan scan, int parts) {
  extern __shared__ __align__(kAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Operand, Epilogue>*>(memory);
  const Embeddings& embeddings = scan.embeddings;
  const int query_tiles = static_cast<int>(gridDim.x) / parts;
  const int part = static_cast<int>(blockIdx.x) / query_tiles;
  const int first = static_cast<int>(blockIdx.x) % query_tiles * kBlockM;
  ptx::pdl_wait_and_trigger();
  Epilogue epilogue(scan, shared.epilogue,
                    first + gpu::warp_index() * gpu::kWarpRows + gpu::first_lane_row(),
                    embeddings.queries);
  const auto first_item = [&](int tile) { return scan.round.first_item(tile * parts + part); };
  shared.mainloop.score(
      embeddings, ceil_div(scan.round.tiles - part, parts),
      [&](int i) { return first + i < embeddings.queries ? first + i : kNoItem; },
      [&](int tile) { return rows_from(first_item(tile), embeddings.items); },
      [&](int tile, const float (&scores)[kLaneScores]) {
        epilogue.add(scores, first_item(tile));
      });
  epilogue.finish();
}

}  // namespace

Search begin_search(const SearchParams& params, bool lists_distinct, Call& call) {
  const Exclusions& exclude = params.exclude;
  // At most half of the slots are taken. They share the states' memory, to be cleared at once.
  const auto bits = static_cast<int>(std::bit_width<std::uint64_t>(2 * exclude.count));
  const std::int64_t of_states =
      (params.queries + 1) * std::int64_t{sizeof(QueryState) / sizeof(Key)};
  const std::int64_t words = of_states + (std::int64_t{1} << bits);
  Key* memory = call.scratch<Key>(words);
  call.enqueue_zeros(OutputPtr{memory}, words, DType::int64);
  const Search search{.states = reinterpret_cast<QueryState*>(memory),
                      .excluded = {exclude.count > 0 ? memory + of_states : nullptr, bits},
                      .distinct = call.scratch<Pair>(lists_distinct ? exclude.count : 0)};
  if (exclude.count > 0 || exclude.offsets) {
    gpu::Launch{.blocks = ceil_div(std::max<std::int64_t>(exclude.count, params.queries), kThreads),
                .threads = kThreads}
        .enqueue(call, exclude_kernel, params, search, call.error_sink(reject_value));
  }
  return search;
}

void enqueue_scan(const Scan& scan, Call& call) {
  if (scan.round.tiles == 0) return;
  if constexpr (kSm90Built) {
    if (call.backend() == Backend::sm90) return sm90::enqueue_scan(scan, call);
  }
  const int query_tiles = ceil_div(scan.embeddings.queries, kBlockM);
  with_operand(scan.embeddings, [&]<class Operand>() {
    const int parts = blocks_per_query_tile(
        scan.round, query_tiles, kResidentBlocks<Operand> * gpu::multiprocessors(call.device()));
    with_epilogue<kMainloopThreads>(scan, [&]<class Epilogue>() {
      static_assert(sizeof(SharedStorage<Operand, Epilogue>) <= gpu::kPortableSharedBytes);
      gpu::Launch{.blocks = std::int64_t{query_tiles} * parts,
                  .threads = kMainloopThreads,
                  .shared_bytes = sizeof(SharedStorage<Operand, Epilogue>)}
          .enqueue(call, scan_kernel<Operand, Epilogue>, scan, parts);
    });
  });
}

}  // namespace hyperfuse::retrieval::sm80
