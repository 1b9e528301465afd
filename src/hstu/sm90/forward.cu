// HSTU attention forward on Hopper. docs/kernels.md explains the schedule.
//
// Persistent blocks take *items*, a tile of queries of one head, from the schedule. A *producer*
// thread loads tiles, and *consumer* warpgroups of 64 queries multiply them. Both see a block's
// work as one stream of key tiles that runs on from item to item: while one tile's scores go
// through SiLU, the tensor cores multiply the previous tile's weights by its values, whichever item
// that belonged to. So the ring of slots holds K0, K1, V0, K2, V1, ...
#include <algorithm>
#include <functional>

#include "hstu/backends.hpp"
#include "hstu/schedule.hpp"
#include "hstu/sm90/scores.cuh"
#include "hstu/sm90/tiles.cuh"
#include "ptx/mma.cuh"

namespace hyperfuse::hstu::sm90 {
namespace {

constexpr int kQueriesPerTile = 128;
constexpr int kConsumers = kQueriesPerTile / kWarpgroupRows;
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
constexpr int kConsumerRegisters = 240;
constexpr int kProducerRegisters = 24;

struct alignas(kAlignment) Item {
  int first_row, length, first_query, head;
  Range keys;  // Empty when the schedule is used up.

  HF_DEVICE bool exists() const { return keys.begin < keys.end; }
};

template <class Element, int kHeadSize>
struct Config {
  using T = Element;
  static constexpr int kSize = kHeadSize;
  static constexpr TileShape kShape = tile_shape(kSize);
  static constexpr int kKeys = kShape.keys;
  static constexpr int kSlots = kShape.key_value_slots;
  static constexpr int kQuerySlots = kShape.query_slots;
  static constexpr int kOutColumns = kShape.out_columns;
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;

  using Queries = Tile<kQueriesPerTile, kSize>;
  using KeysOrValues = Tile<kKeys, kSize>;
  using OutRows = Tile<kWarpRows, kOutColumns>;
};

template <class C>
struct Shared {
  typename C::Queries queries[C::kQuerySlots];
  typename C::KeysOrValues slots[C::kSlots];
  typename C::OutRows out[kConsumerWarps];
  Item items[C::kQuerySlots];  // Each travels with its queries.
  ptx::Barrier queries_loaded[C::kQuerySlots], queries_free[C::kQuerySlots];
  ptx::Barrier slot_loaded[C::kSlots], slot_free[C::kSlots];
};

template <class T>
struct Params {
  CUtensorMap q, k, v, out;
  Schedule schedule;
  ScoreModifier<T> modifier;
  float scale;
  int heads;
};

template <class C>
class Producer {
 public:
  HF_DEVICE Producer(const Params<typename C::T>& params, Shared<C>& shared)
      : params_(params), shared_(shared) {}

  HF_DEVICE void run() {
    const int items = params_.schedule.state->tiles * params_.heads;
    int number = static_cast<int>(blockIdx.x);
    Rows values_due{};
    while (number < items) {
      const Item item = look_up(number);
      if constexpr (C::kQueriesInRegisters) publish(item);
      for (int key = item.keys.begin; key < item.keys.end; key += C::kKeys) {
        // As late as its latency allows, so that the next item goes to the block that is free
        // first.
        if (key + C::kKeys >= item.keys.end) {
          number = static_cast<int>(gridDim.x) + atomicAdd(&params_.schedule.state->items_taken, 1);
        }
        const Rows rows{item.first_row + key, item.length - key, item.head};
        load(params_.k, rows);
        if (values_due.left > 0) load(params_.v, values_due);
        values_due = rows;
        // Queries that stay in shared memory are free late, and the ring must not wait for that.
        if (!C::kQueriesInRegisters && key == item.keys.begin) publish(item);
      }
    }
    if (values_due.left > 0) load(params_.v, values_due);
    publish(Item{});
  }

 private:
  struct Rows {
    int first, left, head;
  };

  HF_DEVICE Item look_up(int number) const {
    const QueryTile tile = params_.schedule.tiles[number / params_.heads];
    const Range queries{tile.first_query, tile.first_query + kQueriesPerTile};
    return {tile.first_row, tile.length, tile.first_query, number % params_.heads,
            params_.modifier.visibility.visible_key_range(queries, tile.length)};
  }

  HF_DEVICE void publish(const Item& item) {
    const int slot = queries_.slot;
    shared_.queries_free[slot].wait(queries_.lap - 1);
    shared_.items[slot] = item;
    if (item.exists()) {
      shared_.queries[slot].load(params_.q, item.first_row + item.first_query,
                                 item.length - item.first_query, item.head,
                                 shared_.queries_loaded[slot]);
    } else {
      shared_.queries_loaded[slot].arrive();
    }
    queries_.advance();
  }

  HF_DEVICE void load(const CUtensorMap& map, const Rows& rows) {
    shared_.slot_free[ring_.slot].wait(ring_.lap - 1);
    shared_.slots[ring_.slot].load(map, rows.first, rows.left, rows.head,
                                   shared_.slot_loaded[ring_.slot]);
    ring_.advance();
  }

  const Params<typename C::T>& params_;
  Shared<C>& shared_;
  ptx::RingCursor<C::kQuerySlots> queries_;
  ptx::RingCursor<C::kSlots> ring_;
};

template <class C>
class Consumer {
  using T = typename C::T;

 public:
  HF_DEVICE Consumer(const Params<T>& params, Shared<C>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  HF_DEVICE void run() {
    if (!begin_item()) return;
    const int first_keys = await_slot();
    start_scores(first_keys);
    ptx::wgmma_wait<0>();
    activate_scores(first_keys);

    // The loop turns between SiLU and the wait for the product that it overlaps. Within one turn,
    // ptxas would move that wait in front of the SiLU.
    int values = -1;
    bool item_ended = false;
    OutPlace place{};
    HF_NO_UNROLL
    while (true) {
      ptx::wgmma_wait<0>();
      ptx::pin(out_);
      if (values >= 0) shared_.slot_free[values].arrive_for_warp();
      round_weights();
      if (item_ended) write_out(place);
      const bool accumulate = values >= 0 && !item_ended;

      place = out_place();
      key_ += C::kKeys;
      item_ended = key_ >= item_.keys.end;
      if (item_ended && !begin_item()) {
        start_values(await_slot(), accumulate);
        ptx::wgmma_wait<0>();
        write_out(place);
        break;
      }

      const int keys = await_slot();
      start_scores(keys);
      values = await_slot();
      start_values(values, accumulate);
      ptx::wgmma_wait<1>();
      activate_scores(keys);
    }
    ptx::wait_store_sources();
  }

 private:
  static constexpr int kScoreSteps = C::kSize / kProductDepth;
  static constexpr int kValueSteps = C::kKeys / kProductDepth;

  struct OutPlace {
    int row, rows_left, head;
  };

  HF_DEVICE int warpgroup() const { return warp_ / 4; }
  HF_DEVICE int first_query() const { return item_.first_query + warp_ * kWarpRows; }

  HF_DEVICE OutPlace out_place() const {
    return {item_.first_row + first_query(), item_.length - first_query(), item_.head};
  }

  HF_DEVICE void release_queries() {
    shared_.queries_free[queries_.slot].arrive_for_warp();
    queries_.advance();
  }

  HF_DEVICE int await_slot() {
    const int slot = ring_.slot;
    shared_.slot_loaded[slot].wait(ring_.lap);
    ring_.advance();
    return slot;
  }

  HF_DEVICE bool begin_item() {
    shared_.queries_loaded[queries_.slot].wait(queries_.lap);
    const Item& item = shared_.items[queries_.slot];
    const auto uniform = [](int value) { return __shfl_sync(gpu::kAllLanes, value, 0); };
    item_ = {item.first_row,
             item.length,
             uniform(item.first_query),
             item.head,
             {uniform(item.keys.begin), uniform(item.keys.end)}};
    key_ = item_.keys.begin;
    if (!item_.exists()) return false;
    if constexpr (C::kQueriesInRegisters) {
      HF_UNROLL
      for (int step = 0; step < kScoreSteps; ++step) {
        ptx::load_matrices(q_[step], shared_.queries[queries_.slot].block_address(
                                         warp_ * kWarpRows, step * kProductDepth));
      }
      release_queries();
    }
    return true;
  }

  // scores = q k^T
  HF_DEVICE void start_scores(int slot) {
    const std::uint64_t keys = shared_.slots[slot].descriptor();
    std::uint64_t queries = shared_.queries[queries_.slot].descriptor(warpgroup() * kWarpgroupRows);
    // Or each step's descriptor would be hoisted out of the main loop, into registers of its own.
    if constexpr (!C::kQueriesInRegisters) ptx::pin(queries);
    ptx::wgmma_fence();
    HF_UNROLL
    for (int step = 0; step < kScoreSteps; ++step) {
      const int column = step * kProductDepth;
      const std::uint64_t b = C::KeysOrValues::at_column(keys, column);
      if constexpr (C::kQueriesInRegisters) {
        ptx::wgmma<T, false>(scores_, q_[step], b, step > 0);
      } else {
        ptx::wgmma<T, false>(scores_, C::Queries::at_column(queries, column), b, step > 0);
      }
    }
    ptx::wgmma_commit();
  }

  HF_DEVICE void activate_scores(int slot) {
    ptx::pin(scores_);
    shared_.slot_free[slot].arrive_for_warp();
    if constexpr (!C::kQueriesInRegisters) {
      if (key_ + C::kKeys >= item_.keys.end) release_queries();
    }
    params_.modifier(scores_, first_query(), key_);
    ptx::pin(scores_);
  }

  // Two neighbouring accumulators, rounded, have the layout of an `a` operand.
  HF_DEVICE void round_weights() {
    ptx::pin(scores_);
    HF_UNROLL
    for (int i = 0; i < C::kKeys / 4; ++i) {
      weights_[i / 4][i % 4] = gpu::pack<T>(scores_[2 * i], scores_[2 * i + 1]);
    }
    ptx::pin(weights_);
  }

  // out (+)= weights v
  HF_DEVICE void start_values(int slot, bool accumulate) {
    const std::uint64_t values = shared_.slots[slot].descriptor();
    ptx::wgmma_fence();
    HF_UNROLL
    for (int step = 0; step < kValueSteps; ++step) {
      ptx::wgmma<T, true>(out_, weights_[step],
                          C::KeysOrValues::at_row(values, step * kProductDepth),
                          accumulate || step > 0);
    }
    ptx::wgmma_commit();
  }

  // Each warp stores its own rows, so that no warp waits for another.
  HF_DEVICE void write_out(const OutPlace& place) {
    ptx::pin(out_);
    if (place.rows_left <= 0) return;
    const typename C::OutRows& staged = shared_.out[warp_];
    HF_UNROLL
    for (int first = 0; first < C::kSize; first += C::kOutColumns) {
      ptx::wait_store_sources();
      __syncwarp();
      HF_UNROLL
      for (int column = 0; column < C::kOutColumns; column += 16) {
        std::uint32_t block[4];
        HF_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int at = (first + column) / 2 + 2 * i;
          block[i] = gpu::pack<T>(out_[at] * params_.scale, out_[at + 1] * params_.scale);
        }
        ptx::store_matrices(staged.block_address(0, column), block);
      }
      ptx::fence_async_proxy();
      __syncwarp();
      if (ptx::elect_one())
        staged.store(params_.out, place.row, place.rows_left, place.head, first);
    }
  }

  const Params<T>& params_;
  Shared<C>& shared_;
  int warp_;
  ptx::RingCursor<C::kQuerySlots> queries_;
  ptx::RingCursor<C::kSlots> ring_;
  Item item_;
  int key_;  // The first of the tile that `scores_` is for.
  std::uint32_t q_[kScoreSteps][4];
  float scores_[C::kKeys / 2];
  std::uint32_t weights_[kValueSteps][4];
  float out_[C::kSize / 2];
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Params<typename C::T> params) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = gpu::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    ptx::init_all(shared.queries_loaded, 1);
    ptx::init_all(shared.queries_free, kConsumerWarps);
    ptx::init_all(shared.slot_loaded, 1);
    ptx::init_all(shared.slot_free, kConsumerWarps);
    for (const CUtensorMap* map : {&params.q, &params.k, &params.v, &params.out})
      ptx::prefetch_map(*map);
  }
  ptx::fence_barrier_init();
  __syncthreads();
  gpu::await_previous_kernel();
  if (warp < kConsumerWarps) {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<C>(params, shared, warp).run();
  } else {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == kConsumerWarps && ptx::elect_one()) Producer<C>(params, shared).run();
  }
}

template <class C>
void launch_forward(const Attention& problem, const Schedule& schedule, void* stream) {
  static_assert(sizeof(Shared<C>) <= 227 * 1024);
  const auto rows_of = [&](const HeadRows& tensor, int width) {
    return gpu::JaggedRows{tensor.data, problem.rows,      problem.heads,
                           width,       tensor.row_stride, tensor.head_stride};
  };
  const HeadRows out{problem.out, std::int64_t{problem.heads} * problem.v_size, problem.v_size};
  const Params<typename C::T> params{
      .q = C::Queries::map_of(rows_of(problem.q, problem.qk_size)),
      .k = C::KeysOrValues::map_of(rows_of(problem.k, problem.qk_size)),
      .v = C::KeysOrValues::map_of(rows_of(problem.v, problem.v_size)),
      .out = C::OutRows::map_of(rows_of(out, problem.v_size)),
      .schedule = schedule,
      .modifier = {problem.visibility, static_cast<float>(problem.alpha)},
      .scale = static_cast<float>(problem.scale),
      .heads = problem.heads};
  gpu::Launch{.blocks = std::min(schedule.capacity * problem.heads,
                                 gpu::current_device_info().multiprocessors),
              .threads = kThreads,
              .shared_bytes = sizeof(Shared<C>)}
      .now(stream, forward_kernel<C>, params);
}

}  // namespace

void run(const Attention& problem, Call& call) {
  const Schedule schedule = plan_schedule(problem, kQueriesPerTile, call);
  with_padded_size(problem, [&]<int kSize>() {
    gpu::with_16_bit_type(problem.dtype, [&]<class T>() {
      call.enqueue(std::bind_front(launch_forward<Config<T, kSize>>, problem, schedule));
    });
  });
}

}  // namespace hyperfuse::hstu::sm90
