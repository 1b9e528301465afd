#include "retrieval/loss/cpu/shared_negatives.hpp"

namespace hyperfuse::retrieval::cpu {

SharedNegatives::SharedNegatives(const LossParams& params, const simd::Machine& machine,
                                 int most_queries)
    : queries(most_queries, params.width),
      negatives(kSharedTile, params.width),
      scores(most_queries, kSharedTile),
      params_(params),
      machine_(machine),
      transposed_(params.width, kSharedTile) {}

void SharedNegatives::load_negatives(std::int64_t first) {
  const int width = params_.width;
  count = static_cast<int>(std::min<std::int64_t>(params_.negatives - first, kSharedTile));
  for (int j = 0; j < count; ++j) {
    const std::int64_t item = params_.negative(0, first + j);
    machine_.load(block_of(params_.table, item, 1, width), negatives.from_row(j));
    scales[j] = params_.norm(machine_.dot(negatives[j], negatives[j], width)).inverse *
                params_.inverse_temperature.as<float>();
    log_q_[j] = params_.log_q_of<float>(item);
    ids_[j] = params_.id_of(item);
  }
  machine_.load(negatives.block(count, width).transposed(), transposed_);
}

void SharedNegatives::load_queries(Range rows) {
  rows_ = rows;
  machine_.load(block_of(params_.query, rows.begin, rows.size(), params_.width), queries);
  for (int i = 0; i < rows.size(); ++i) {
    if (params_.weight<float>(rows.begin + i) == 0) std::fill_n(queries[i], params_.width, 0.0F);
  }
}

void SharedNegatives::score() {
  machine_.exact.multiply(
      {queries.block(rows_.size(), params_.width), transposed_, scores, count, false});
  for (int i = 0; i < rows_.size(); ++i) {
    float* row = scores[i];
    for (int j = 0; j < kSharedTile; ++j) row[j] = row[j] * scales[j] - log_q_[j];
    const std::int64_t target = params_.targets[rows_.begin + i];
    for (int j = 0; j < count; ++j) {
      if (ids_[j] == target) [[unlikely]]
        row[j] = -std::numeric_limits<float>::infinity();
    }
  }
}

}  // namespace hyperfuse::retrieval::cpu
