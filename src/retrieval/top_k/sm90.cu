// A scan on Hopper. A producer streams the table with TMA. Two consumer warpgroups keep 64 queries
// each in registers, and take turns: one multiplies a tile with wgmma while the other runs its
// epilogue.
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tile.cuh"
#include "gpu/vector.cuh"
#include "retrieval/top_k/gpu/epilogue.cuh"

namespace hyperfuse::retrieval::sm90 {
namespace {

using namespace gpu::sm90;

constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
constexpr int kBlockThreads = kConsumerThreads + gpu::kWarpSize;
constexpr int kTurnBarrier = 1;  // And the next, for the second consumer.

template <int kWidth, class Epilogue>
struct SharedStorage {
  using TableTile = Tile<kTileItems, kWidth>;
  static constexpr int kStages = 192 * 1024 / sizeof(TableTile);

  TableTile stages[kStages];
  typename Epilogue::Storage epilogue;
  Pipeline<kStages> pipeline;
};

// The warp's 16 queries as wgmma's A operands. They may have any alignment.
template <int kSteps>
HF_DEVICE void load_queries(std::uint32_t (&words)[kSteps][4], const Embeddings& embeddings,
                            int query) {
  HF_UNROLL
  for (int i = 0; i < 4 * kSteps; ++i) {
    const int row = query + i % 2 * 8;
    const int column = i / 2 * 8 + gpu::first_lane_column();
    const auto value = [&](int at) -> std::uint32_t {
      const bool exists = row < embeddings.queries && at < embeddings.width;
      return exists ? embeddings.query.at<std::uint16_t>(row)[at] : 0;
    };
    words[i / 4][i % 4] = value(column) | value(column + 1) << 16U;
  }
}

template <class T, int kWidth, class Epilogue>
__global__ void __launch_bounds__(kBlockThreads, 1)
    scan_kernel(const __grid_constant__ CUtensorMap table, const __grid_constant__ Scan scan,
                int parts) {
  using S = SharedStorage<kWidth, Epilogue>;
  extern __shared__ __align__(1024) std::byte memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  if (threadIdx.x == 0) {
    shared.pipeline.init(1);
    ptx::prefetch_tensor_map(table);
  }
  ptx::fence_barrier_init();
  __syncthreads();
  ptx::pdl_wait_and_trigger();

  // Neighbouring blocks have the same tiles, so that one of them finds each in L2.
  const int query_tiles = static_cast<int>(gridDim.x) / parts;
  const int part = static_cast<int>(blockIdx.x) / query_tiles;
  const int tiles = ceil_div(scan.round.tiles - part, parts);
  const int warp = gpu::warp_index();
  if (warp == kConsumerWarps) {
    if (!ptx::elect_one()) return;
    for (int i = 0; i < tiles; ++i) {
      const int first = scan.round.first_item(i * parts + part);
      shared.pipeline.producer_acquire(i);
      shared.stages[i % S::kStages].load(table, first, scan.embeddings.items - first, 0,
                                         shared.pipeline.full_barrier(i));
    }
    return;
  }

  const int query = static_cast<int>(blockIdx.x) % query_tiles * kBlockM + warp * gpu::kWarpRows +
                    gpu::first_lane_row();
  std::uint32_t queries[kWidth / kMmaK][4];
  load_queries(queries, scan.embeddings, query);
  Epilogue epilogue(scan, shared.epilogue, query, scan.embeddings.queries);
  const int consumer = warp / 4;
  float scores[kLaneScores] = {};
  HF_NO_UNROLL
  for (int i = 0; i < tiles; ++i) {
    shared.pipeline.consumer_wait(i);
    if (i > 0 || consumer > 0) ptx::named_barrier_sync(kTurnBarrier + consumer, kConsumerThreads);
    const std::uint64_t tile = shared.stages[i % S::kStages].descriptor();
    ptx::fence_operand(scores);
    ptx::wgmma_fence();
    HF_UNROLL
    for (int step = 0; step < kWidth / kMmaK; ++step)
      ptx::wgmma<T, false>(scores, queries[step], S::TableTile::at_column(tile, step * kMmaK),
                           step > 0);
    ptx::wgmma_commit();
    if (i + 1 < tiles || consumer == 0)
      ptx::named_barrier_arrive(kTurnBarrier + 1 - consumer, kConsumerThreads);
    const int first = scan.round.first_item(i * parts + part);
    ptx::wgmma_wait<0>();
    ptx::fence_operand(scores);
    shared.pipeline.consumer_release(i);
    epilogue.add(scores, first);
  }
  epilogue.finish();
}

template <class T, int kWidth, class Epilogue>
void launch(const Scan& scan, void* stream) {
  using S = SharedStorage<kWidth, Epilogue>;
  static_assert(sizeof(S) <= kMaxSharedBytes);
  const Embeddings& embeddings = scan.embeddings;
  const Matrix& table = embeddings.table;
  const CUtensorMap map = S::TableTile::map_of(
      {table.first.address, embeddings.items, 1, embeddings.width, table.stride, table.stride});
  const int query_tiles = ceil_div(embeddings.queries, kBlockM);
  const int parts =
      blocks_per_query_tile(scan.round, query_tiles, gpu::current_device_info().multiprocessors);
  gpu::Launch{.blocks = std::int64_t{query_tiles} * parts,
              .threads = kBlockThreads,
              .shared_bytes = sizeof(S)}
      .now(stream, scan_kernel<T, kWidth, Epilogue>, map, scan, parts);
}

}  // namespace

void enqueue_scan(const Scan& scan, Call& call) {
  gpu::with_16_bit_type(scan.embeddings.table.dtype, [&]<class T>() {
    with_epilogue<kConsumerThreads>(scan, [&]<class Epilogue>() {
      const int width = scan.embeddings.width;
      auto* chosen = width <= 128 ? launch<T, 128, Epilogue> : launch<T, 256, Epilogue>;
      if (width <= 64) chosen = launch<T, 64, Epilogue>;
      call.enqueue([scan, chosen](void* stream) { chosen(scan, stream); });
    });
  });
}

}  // namespace hyperfuse::retrieval::sm90
