// Sorts all of a query's items.
#include <algorithm>
#include <limits>

#include "retrieval/common/reference.hpp"
#include "retrieval/top_k/params.hpp"

namespace hyperfuse::retrieval::reference {
namespace {

struct Scored {
  double score;
  int item;
};

std::vector<Scored> items_in_order(const SearchParams& params, int query) {
  std::vector<bool> is_excluded(params.items);
  const Range64 run = params.exclude.of(query);
  for (std::int64_t entry = run.begin; entry < run.end; ++entry) {
    if (const std::int64_t item = params.exclude.items[entry]; item != kNoItem)
      is_excluded[item] = true;
  }
  const Row values = read_row(params.query, query, params.width);
  std::vector<Scored> found;
  for (int item = 0; item < params.items; ++item) {
    double score = dot(values, read_row(params.table, item, params.width));
    if (params.result_dtype == DType::float32) score = static_cast<float>(score);
    if (!is_excluded[item] && !std::isnan(score)) found.push_back({score, item});
  }
  std::ranges::stable_sort(found, std::greater{}, &Scored::score);
  return found;
}

}  // namespace

void run(const TopKParams& params, Call& call) {
  call.enqueue([params, &call](void* /*stream*/) {
    for (int query = 0; query < params.queries; ++query) {
      call.check_interrupt();
      std::vector<Scored> best = items_in_order(params, query);
      best.resize(params.k, {-std::numeric_limits<double>::infinity(), kNoItem});
      for (std::int64_t place = std::int64_t{query} * params.k; const Scored& each : best) {
        const DType dtype = params.result_dtype;
        round_into(params.scores.as<std::byte>() + place * size_of(dtype), dtype, &each.score, 1);
        params.rows[place++] = each.item;
      }
    }
  });
}

void run(const RankParams& params, Call& call) {
  call.enqueue([params, &call](void* /*stream*/) {
    for (int query = 0; query < params.queries; ++query) {
      call.check_interrupt();
      const std::vector<Scored> all = items_in_order(params, query);
      const auto found = std::ranges::find(all, params.targets[query], &Scored::item);
      params.ranks[query] = found == all.end() ? params.no_rank() : found - all.begin() + 1;
    }
  });
}

}  // namespace hyperfuse::retrieval::reference
