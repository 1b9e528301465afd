// The searches on the CPU. A task scans a part of the table for a block of queries, a tile at a
// time. The tile's rows are the GEMM's left factor, so an fp32 table is read where it lies.
#include <algorithm>
#include <functional>
#include <limits>

#include "retrieval/common/cpu.hpp"
#include "retrieval/top_k/params.hpp"
#include "retrieval/top_k/simd.hpp"

namespace hyperfuse::retrieval::cpu {
namespace {

constexpr int kBlockQueries = 256;
constexpr int kTileItems = 48;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// What the tasks of a block of queries share.
class QueryBlock {
 public:
  QueryBlock(const SearchParams& params, const simd::Machine& machine, Range queries)
      : queries(queries),
        params_(params),
        machine_(machine),
        transposed_(params.width, queries.size()) {
    machine.load(block_of(params.query, queries.begin, queries.size(), params.width).transposed(),
                 transposed_);
    for (int query = 0; query < queries.size(); ++query) {
      const Range64 run = params.exclude.of(queries.begin + query);
      for (std::int64_t entry = run.begin; entry < run.end; ++entry)
        excluded_.emplace_back(params.exclude.items[entry], query);
    }
    std::ranges::sort(excluded_);
  }

  // Calls body(the first item, its tile) for each tile. An excluded item has the score NaN.
  void scan(Range64 items, const float* thresholds, const auto& body) const {
    const auto most = static_cast<int>(std::clamp<std::int64_t>(items.size(), 1, kTileItems));
    const Buffer scores(most, queries.size());
    const Buffer widened(most, params_.width);
    const auto rows_from = [&](std::int64_t first) {
      const auto count = static_cast<int>(std::min<std::int64_t>(kTileItems, items.end - first));
      return block_of(params_.table, first, count, params_.width);
    };
    auto next = std::ranges::lower_bound(excluded_, Excluded{items.begin, 0});
    for (std::int64_t first = items.begin; first < items.end; first += kTileItems) {
      if ((first - items.begin) % (256 * kTileItems) == 0) machine_.threads.check_interrupt();
      simd::Block rows = rows_from(first);
      if (rows.dtype != DType::float32) {
        machine_.load(rows, widened);
        rows = widened.block(rows.rows, rows.columns);
      }
      const bool is_last = first + rows.rows == items.end;
      const simd::Block upcoming = is_last ? rows : rows_from(first + rows.rows);
      machine_.exact.multiply(
          {rows, transposed_, scores, queries.size(), false, {&upcoming, is_last ? 0U : 1U}});
      for (; next != excluded_.end() && next->first < first + rows.rows; ++next)
        scores[next->first - first][next->second] = kNan;
      body(first, simd::ScoreTile{scores, rows.rows, queries.size(), thresholds});
    }
  }

  std::vector<float> thresholds(float value) const {
    std::vector<float> values(queries.size(), value);
    values.resize(round_up(queries.size(), simd::kPadding), kNan);
    return values;
  }

  Range queries;

 private:
  using Excluded = std::pair<std::int64_t, int>;  // An item, and a query of this block.

  const SearchParams& params_;
  const simd::Machine& machine_;
  Buffer transposed_;
  std::vector<Excluded> excluded_;
};

// Calls finish(block, the results of search(block, items) for parts of the table) for each block.
// The threads share the table if there are too few blocks for them.
void for_each_block(const SearchParams& params, const simd::Machine& machine, const auto& search,
                    const auto& finish) {
  constexpr int kLeastPart = 4096;
  const int threads = machine.threads.size();
  const int parts = std::clamp(params.items / kLeastPart, 1, threads);
  const bool splits_table = parts == threads && params.queries < 4 * threads * kBlockQueries;
  const int size =
      splits_table
          ? kBlockQueries
          : std::min(round_up(ceil_div(params.queries, threads), simd::kPadding), kBlockQueries);
  const auto run_block = [&](std::int64_t number) {
    const auto first = static_cast<int>(number * size);
    const QueryBlock block(params, machine, {first, std::min(first + size, params.queries)});
    std::vector<decltype(search(block, Range64{}))> results(splits_table ? parts : 1);
    const auto run_part = [&](std::int64_t part) {
      results[part] = search(block, nth_split(params.items, std::ssize(results), part));
    };
    if (splits_table) {
      parallel_tasks(machine.threads, parts, run_part);
    } else {
      run_part(0);
    }
    finish(block, results);
  };
  const int blocks = ceil_div(params.queries, size);
  if (!splits_table) return parallel_tasks(machine.threads, blocks, run_block);
  for (int number = 0; number < blocks; ++number) run_block(number);
}

void keep_best(std::vector<Key>& keys, int k) {
  if (std::ssize(keys) <= k) return;
  std::ranges::nth_element(keys, keys.begin() + k - 1, std::greater{});
  keys.resize(k);
}

// Returns for each query some keys, among which are the best k of these items.
std::vector<std::vector<Key>> candidates_in(const QueryBlock& block, Range64 items, int k,
                                            const simd::SearchKernels& kernels) {
  std::vector<std::vector<Key>> candidates(block.queries.size());
  std::vector<float> thresholds = block.thresholds(-std::numeric_limits<float>::infinity());
  std::vector<simd::Hit> hits(kTileItems * candidates.size());
  block.scan(items, thresholds.data(), [&](std::int64_t first, const simd::ScoreTile& tile) {
    for (const auto [item, query] : std::span(hits.data(), kernels.filter(tile, hits.data()))) {
      std::vector<Key>& keys = candidates[query];
      keys.push_back(key_of(tile.scores[item][query], first + item));
      if (std::ssize(keys) <= 2 * k) continue;
      keep_best(keys, k);
      thresholds[query] = score_above(keys.back());
    }
  });
  return candidates;
}

// Returns 0 if the target has no place. Its score is a tile's, to have the same bits.
Key key_of_target(const RankParams& params, const simd::Machine& machine, int query) {
  const QueryBlock alone(params, machine, {query, query + 1});
  const std::int64_t target = params.targets[query];
  float score = kNan;
  alone.scan(
      {target, target + 1}, nullptr,
      [&](std::int64_t /*first*/, const simd::ScoreTile& tile) { score = *tile.scores.data; });
  return std::isnan(score) ? 0 : key_of(score, target);
}

// Returns for each query how many of these items beat its target.
std::vector<std::int64_t> count_better(const QueryBlock& block, Range64 items, const Key* targets,
                                       const simd::SearchKernels& kernels) {
  const int queries = block.queries.size();
  std::vector<std::int64_t> better(queries);
  std::vector<float> thresholds = block.thresholds(0);
  std::vector<std::int32_t> counts(thresholds.size());
  for (int query = 0; query < queries; ++query) {
    const Key key = targets[query];
    thresholds[query] = item_of(key) < items.begin ? score_above(key) : score_of(key);
  }
  block.scan(items, thresholds.data(), [&](std::int64_t first, const simd::ScoreTile& tile) {
    kernels.count(tile, counts.data());
    for (int query = 0; query < queries; ++query) {
      better[query] += counts[query];
      const std::int64_t own = item_of(targets[query]) - first;
      if (own < 0 || own >= tile.items) continue;
      // From the target on, an equal score no longer counts.
      for (std::int64_t item = own; item < tile.items; ++item)
        better[query] -= tile.scores[item][query] == thresholds[query] ? 1 : 0;
      thresholds[query] = score_above(targets[query]);
    }
  });
  return better;
}

void write_best(const TopKParams& params, std::int64_t query, std::vector<Key>& keys) {
  keep_best(keys, params.k);
  std::ranges::sort(keys, std::greater{});
  for (int i = 0; i < params.k; ++i) {
    const bool exists = i < std::ssize(keys);
    params.scores.as<float>()[query * params.k + i] = score_of(exists ? keys[i] : 0);
    params.rows[query * params.k + i] = exists ? std::int64_t{item_of(keys[i])} : kNoItem;
  }
}

}  // namespace

void run(const TopKParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    const simd::SearchKernels kernels = simd::search_kernels(machine.backend);
    for_each_block(
        params, machine,
        [&](const QueryBlock& block, Range64 items) {
          return candidates_in(block, items, params.k, kernels);
        },
        [&](const QueryBlock& block, const auto& parts) {
          for (int query = 0; query < block.queries.size(); ++query) {
            std::vector<Key> keys;
            for (const auto& part : parts)
              keys.insert(keys.end(), part[query].begin(), part[query].end());
            write_best(params, block.queries.begin + query, keys);
          }
        });
  });
}

void run(const RankParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    const simd::SearchKernels kernels = simd::search_kernels(machine.backend);
    std::vector<Key> targets(params.queries);
    parallel_for(machine.threads, params.queries, simd::kPadding * params.width,
                 [&](Range64 queries) {
                   for (auto query = static_cast<int>(queries.begin); query < queries.end; ++query)
                     targets[query] = key_of_target(params, machine, query);
                 });
    for_each_block(
        params, machine,
        [&](const QueryBlock& block, Range64 items) {
          return count_better(block, items, &targets[block.queries.begin], kernels);
        },
        [&](const QueryBlock& block, const auto& parts) {
          for (int query = block.queries.begin; query < block.queries.end; ++query) {
            std::int64_t rank = 1;
            for (const auto& part : parts) rank += part[query - block.queries.begin];
            params.ranks[query] = targets[query] == 0 ? params.no_rank() : rank;
          }
        });
  });
}

}  // namespace hyperfuse::retrieval::cpu
