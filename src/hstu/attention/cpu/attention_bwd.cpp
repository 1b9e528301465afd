// Normally one task computes dQ, dK and dV of a group of heads, with five GEMMs a tile. A sequence
// that is too large for one task is split twice, by keys for dK and dV and by queries for dQ. That
// takes seven GEMMs, and gives the same bits. So are all sequences if heads share a key head.
#include <algorithm>
#include <span>

#include "hstu/attention/cpu/tasks.hpp"
#include "hstu/attention/params.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

constexpr std::int64_t kGradQCapacity = 1 << 19;
static_assert(padded_size(kMaxWorkTileQueries, kMaxHeadSize) <= kGradQCapacity);

struct alignas(64) Sums {
  float grad_q[kGradQCapacity];
  float grad_k[padded_size(kMaxHeadSize, kKeyTile)];
  float grad_v[padded_size(kMaxHeadSize, kKeyTile)];
  float by_keys[padded_size(kKeyTile, kMaxHeadSize)];
};

WorkTile whole(const Sequence& sequence) {
  return {sequence, queries_of(sequence), {0, sequence.length}, {.grad_q = true, .grad_kv = true}};
}

// For each key tile of a sequence, the runs of blocks of queries whose key ranges reach it.
using QueriesByTile = std::vector<std::vector<Range>>;

QueriesByTile queries_by_tile(const Job& job, const Sequence& sequence) {
  QueriesByTile by_tile(ceil_div(sequence.length, kKeyTile));
  const HeadTiles tiles(job, sequence, job.heads_of(0), {});
  const Range all = queries_of(sequence);
  for (int first = all.begin; first < all.end; first += job.gemm.block_rows) {
    const Range block = all.within({first, first + job.gemm.block_rows});
    for (int key = tiles.tile_from(0, block); key < sequence.length;
         key = tiles.tile_from(key + kKeyTile, block)) {
      std::vector<Range>& runs = by_tile[key / kKeyTile];
      if (runs.empty() || runs.back().end < block.begin) runs.push_back(block);
      runs.back().end = block.end;
    }
  }
  return by_tile;
}

class Backward {
 public:
  explicit Backward(const Job& job)
      : job_(job),
        problem_(job.problem),
        grad_q_(job, problem_.grad_q, problem_.qk_size, false),
        grad_k_(job, problem_.grad_k, problem_.qk_size, true),
        grad_v_(job, problem_.grad_v, problem_.v_size, true) {
    const std::vector<Sequence> sequences = sequences_of(problem_.batch);
    for (const Result& result : {grad_q_, grad_k_, grad_v_}) result.zero_rows_outside(sequences);
    double cost_per_thread = 0;
    for (const Sequence& sequence : sequences) {
      cost_per_thread +=
          cost_of(problem_, whole(sequence)) * job.groups() / job.machine.threads.size();
      longest_ = larger(longest_, sequence.length - smaller(sequence.first_query, 0));
    }
    if (problem_.key_ranges) {
      queries_by_tile_.resize(problem_.batch.sequences);
      parallel_tasks(job.machine.threads, std::ssize(sequences), [&](std::int64_t i) {
        queries_by_tile_[sequences[i].index] = queries_by_tile(job, sequences[i]);
      });
    }
    const int step = queries_per_work_tile(job, sequences);
    for (const Sequence& sequence : sequences)
      add_work_tiles(whole(sequence), 1.3 * cost_per_thread, step);
    sort_longest_first(problem_, work_tiles_);
  }

  void run() const {
    const RelativeBiasParams& relative = problem_.relative;
    ThreadPool& threads = job_.machine.threads;
    const std::int64_t tasks = std::ssize(work_tiles_) * job_.groups();
    if (!relative.time.gradient && !relative.position.gradient) {
      return parallel_tasks(threads, tasks, [&](std::int64_t task) { run_task(task, nullptr); });
    }
    // Tasks are assigned to parts statically, so the sums do not depend on timing.
    const std::int64_t parts = std::min<std::int64_t>(tasks, 4 * threads.size());
    std::vector<RelativeSums> sums(parts, RelativeSums(relative, longest_ + kKeyTile));
    parallel_tasks(threads, parts, [&](std::int64_t part) {
      for (std::int64_t task = part; task < tasks; task += parts) {
        threads.check_interrupt();
        run_task(task, &sums[part]);
      }
    });
    write_gradients(relative, sums);
  }

 private:
  void add_work_tiles(const WorkTile& all, double most_cost, int step) {
    if (problem_.kv_heads == problem_.heads &&
        padded_size(all.queries.size(), job_.group_width(problem_.qk_size)) <= kGradQCapacity &&
        cost_of(problem_, all) <= most_cost) {
      return work_tiles_.push_back(all);
    }
    for (int first = 0; first < all.keys.end; first += kKeyTile) {
      work_tiles_.push_back({all.sequence,
                             all.queries,
                             all.keys.within({first, first + kKeyTile}),
                             {.grad_kv = true}});
    }
    for (int first = all.queries.begin; first < all.queries.end; first += step) {
      work_tiles_.push_back(
          {all.sequence, all.queries.within({first, first + step}), all.keys, {.grad_q = true}});
    }
  }

  void run_task(std::int64_t task, RelativeSums* relative) const {
    const WorkTile& work = work_tiles_[task / job_.groups()];
    const Range heads = job_.heads_of(task % job_.groups());
    const Wanted wanted = work.wanted;
    // The first of the heads that share a key head works for them all. Their groups have one head.
    const FastDivmod& sharing = problem_.heads_per_kv_head;
    if (wanted.grad_kv && sharing.remainder(heads.begin) != 0) return;
    const int sharers = wanted.grad_kv ? sharing.divisor() : 1;
    const Range kv_heads{problem_.kv_head_of(heads.begin), problem_.kv_head_of(heads.end - 1) + 1};
    const auto alpha = problem_.alpha.as<float>();
    const int qk_width = job_.group_width(problem_.qk_size);
    const int v_width = job_.group_width(problem_.v_size);
    auto& sums = thread_memory<Sums>();
    const Tile grad_q = zeros_in(sums.grad_q, wanted.grad_q ? work.queries.size() : 0, qk_width);
    HeadTiles tiles(job_, work.sequence, heads, wanted);
    // Keys that no query sees must still get zero gradients.
    const auto tile_from = [&](int key) {
      return wanted.grad_kv ? key : tiles.tile_from(key, work.queries);
    };
    const auto add_block = [&](Tile grad_k, Tile grad_v, Range block, int head) {
      const int qk_offset = job_.offset_of(head, problem_.qk_size);
      const int v_offset = job_.offset_of(head, problem_.v_size);
      if (wanted.grad_q) {
        if (relative != nullptr) tiles.add_relative_gradients(*relative);
        tiles.add_grad_q(grad_q.from_row(block.begin - work.queries.begin).from_column(qk_offset));
      }
      if (wanted.grad_kv) tiles.add_grad_kv(grad_k.from_row(qk_offset), grad_v.from_row(v_offset));
    };
    const auto add_tile = [&](Tile grad_k, Tile grad_v, int key) {
      for (const Range queries : queries_to_visit(work, key)) {
        tiles.for_each_block(
            key, queries, [&](Range block, int head) { add_block(grad_k, grad_v, block, head); });
      }
    };
    for (int key = tile_from(work.keys.begin); key < work.keys.end;
         key = tile_from(key + kKeyTile)) {
      const Tile grad_k = zeros_in(sums.grad_k, wanted.grad_kv ? qk_width : 0, kKeyTile);
      const Tile grad_v = zeros_in(sums.grad_v, wanted.grad_kv ? v_width : 0, kKeyTile);
      for (int sharer = 0; sharer < sharers; ++sharer) {
        tiles.set_heads({heads.begin + sharer, heads.end + sharer});
        add_tile(grad_k, grad_v, key);
      }
      if (!wanted.grad_kv) continue;
      const Range keys = work.keys.within({key, key + kKeyTile});
      grad_k_.store(transposed(grad_k.block(qk_width, keys.size())), work.sequence, kv_heads, keys,
                    alpha);
      grad_v_.store(transposed(grad_v.block(v_width, keys.size())), work.sequence, kv_heads, keys);
    }
    if (wanted.grad_q) grad_q_.store(grad_q, work.sequence, heads, work.queries, alpha);
  }

  // A task for dK and dV has all the queries, and trying them on every tile takes quadratic time.
  std::span<const Range> queries_to_visit(const WorkTile& work, int key) const {
    if (!problem_.key_ranges || !work.wanted.grad_kv) return {&work.queries, 1};
    return queries_by_tile_[work.sequence.index][key / kKeyTile];
  }

  Tile transposed(const simd::Block& block) const {
    const Tile result{thread_memory<Sums>().by_keys, simd::pitch_for(block.rows)};
    job_.machine.widen(block.transposed(), result);
    return result;
  }

  const Job& job_;
  const AttentionParams& problem_;
  Result grad_q_, grad_k_, grad_v_;
  std::vector<WorkTile> work_tiles_;
  std::vector<QueriesByTile> queries_by_tile_;  // By sequence, with key ranges.
  int longest_ = 0;
};

}  // namespace

void backward(const AttentionParams& problem, Call& call) {
  simd::enqueue(call, [problem](const Machine& machine) { Backward(Job(machine, problem)).run(); });
}

}  // namespace hyperfuse::hstu::cpu
