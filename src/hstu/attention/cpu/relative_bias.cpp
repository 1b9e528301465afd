#include "hstu/attention/cpu/relative_bias.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/dtype.hpp"

namespace hyperfuse::hstu::cpu {

TimeTable::TimeTable(const RelativeBiasParams& relative)
    : buckets(relative.buckets()), weights(simd::table_size(relative.time.count)) {
  std::copy_n(relative.time.values.as<double>(), relative.time.count, weights.begin());
}

RelativeSums::RelativeSums(const RelativeBiasParams& relative, int longest)
    : by_bucket(relative.time.gradient ? relative.time.count : 0),
      first_position(relative.position_index(-longest)),
      by_position(relative.position.gradient ? relative.position_index(longest) + 1 - first_position
                                             : 0) {}

void write_gradients(const RelativeBiasParams& relative, const std::vector<RelativeSums>& parts) {
  const auto write = [&](const Weights& weights, auto add_part) {
    if (!weights.gradient) return;
    std::vector<double> totals(weights.count);
    for (const RelativeSums& part : parts) add_part(part, totals.data());
    round_into(weights.gradient.address, weights.dtype, totals.data(), weights.count);
  };
  write(relative.time, [](const RelativeSums& part, double* totals) {
    for (const simd::BucketSum& sum : part.by_bucket) *totals++ += sum.total();
  });
  write(relative.position, [](const RelativeSums& part, double* totals) {
    totals += part.first_position;
    for (const double sum : part.by_position) *totals++ += sum;
  });
}

void RelativeTile::set_keys(const AttentionParams& problem, const Sequence& sequence, Range keys) {
  first_key_ = keys.begin;
  for (int i = 0; problem.relative.time.values && i < kKeyTile; ++i) {
    key_times_[i] = problem.time_of_key(sequence, smaller(keys.begin + i, keys.end - 1));
  }
}

void RelativeTile::write_terms(const simd::Machine& machine, const RelativeBiasParams& relative,
                               const TimeTable& table, const Sequence& sequence, Range queries,
                               int columns, simd::Tile terms) {
  rows_ = queries.size();
  columns_ = round_up(columns, simd::kPadding);
  first_query_ = queries.begin;
  last_ = relative.last_position(sequence);
  first_distance_ = smaller(first_key_, last_) - smaller(first_query_, last_) - (rows_ - 1);
  last_row_ = larger(last_ - first_query_, 0);
  last_column_ = larger(last_ - first_key_, 0);
  for (int row = 0; row < rows_; ++row) {
    if (!relative.time.values) {
      std::fill_n(terms[row], columns_, 0.0F);
      continue;
    }
    simd::bucket_kernels(machine.backend)
        .bucket_integers(table.buckets, relative.time_of_query(sequence, queries.begin + row),
                         key_times_, buckets_[row], columns_);
    simd::bucket_kernels(machine.backend)
        .look_up(table.weights.data(), buckets_[row], terms[row], sizeof(float), columns_);
  }
  if (!relative.position.values) return;
  if (is_grouped(relative)) {
    return for_each_pair(relative, [&](int row, int column, int weight) {
      terms[row][column] += static_cast<float>(relative.position.values.as<double>()[weight]);
    });
  }
  for (int i = 0; i < diagonal_count(); ++i) {
    diagonals_[i] =
        static_cast<float>(relative.position.values.as<double>()[weight_of(relative, i)]);
  }
  if (!repeats_positions()) return machine.add(diagonals_by_row(), terms, rows_, columns_);
  const int distinct = distinct_columns();
  for (int row = 0; row < rows_; ++row) {
    const float* weights = diagonals_of(row);
    float* sums = terms[row];
    std::transform(sums, sums + distinct, weights, sums, std::plus());
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it cannot see the tile's limits.
    const float of_targets = weights[distinct - 1];
    std::for_each(sums + distinct, sums + columns_, [=](float& sum) { sum += of_targets; });
  }
}

void RelativeTile::add_gradients(const simd::Machine& machine, const RelativeBiasParams& relative,
                                 simd::Tile grad_scores, RelativeSums& sums) {
  for (int row = 0; relative.time.gradient && row < rows_; ++row) {
    simd::bucket_kernels(machine.backend)
        .add_by_bucket(grad_scores[row], buckets_[row], sums.by_bucket.data(), columns_);
  }
  if (!relative.position.gradient) return;
  if (is_grouped(relative)) {
    return for_each_pair(relative, [&](int row, int column, int weight) {
      sums.by_position[weight - sums.first_position] += grad_scores[row][column];
    });
  }
  std::fill_n(diagonals_, diagonal_count(), 0.0F);
  if (repeats_positions()) {
    const int distinct = distinct_columns();
    for (int row = 0; row < rows_; ++row) {
      const float* terms = grad_scores[row];
      float* totals = diagonals_of(row);
      std::transform(terms, terms + distinct, totals, totals, std::plus());
      // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it cannot see the tile's limits.
      totals[distinct - 1] += std::reduce(terms + distinct, terms + columns_);
    }
  } else {
    machine.add(grad_scores, diagonals_by_row(), rows_, columns_);
  }
  for (int i = 0; i < diagonal_count(); ++i) {
    sums.by_position[weight_of(relative, i) - sums.first_position] += diagonals_[i];
  }
}

}  // namespace hyperfuse::hstu::cpu
