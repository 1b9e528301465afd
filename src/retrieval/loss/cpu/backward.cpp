// The loss's gradients on the CPU. A row of the table sums its terms in the order of the queries,
// after a counting sort.
#include <numeric>

#include "retrieval/loss/cpu/shared_negatives.hpp"

namespace hyperfuse::retrieval::cpu {
namespace {

constexpr int kBatch =
    64;  // Terms that are summed apart, which keeps the chain of roundings short.

class Backward {
 public:
  Backward(const LossBackwardParams& params, const simd::Machine& machine)
      : params_(params),
        machine_(machine),
        kernels_(simd::loss_kernels(machine.backend)),
        saved_(params.saved<float>()),
        width_(params.width),
        of_queries_(std::int64_t{params.queries} * (params.own_negatives() + 1)) {}

  void run() {
    const bool has_sums = params_.is_shared && !params_.sums_in_place();
    const std::int64_t sums =
        has_sums ? std::int64_t{params_.query_parts()} * params_.negatives : 0;
    if (params_.grad_table) {
      items_.assign(of_queries_ + sums, kNoItem);
      terms_.resize(items_.size());
      shared_sums_.resize(sums * width_);
    }
    parallel_for(machine_.threads, params_.queries, width_ + 4 * params_.own_negatives(),
                 [&](Range64 rows) { through_queries(rows); });
    if (!params_.grad_table) return;
    if (params_.is_shared) {
      const auto tiles = ceil_div<std::int64_t>(params_.negatives, kSharedTile);
      parallel_tasks(machine_.threads, tiles * params_.query_parts(), [&](std::int64_t task) {
        sum_shared(task % tiles * kSharedTile, task / tiles);
      });
    }
    sort_terms();
    const std::int64_t task_rows =
        std::clamp(params_.items / (8 * machine_.threads.size()), 1, 1024);
    parallel_tasks(
        machine_.threads, ceil_div(std::int64_t{params_.items}, task_rows), [&](std::int64_t task) {
          sum_terms(Range64{task * task_rows, (task + 1) * task_rows}.within({0, params_.items}));
        });
  }

 private:
  // The gradient of the row's dot products, but for their probabilities.
  float of_dots(std::int64_t row) const {
    return params_.row_gradient<float>(row) * params_.inverse_temperature.as<float>();
  }

  void store(simd::Tile values, int rows, float factor, OutputPtr result, DType dtype,
             std::int64_t row) const {
    machine_.store(values, rows, width_, factor,
                   result.as<std::byte>() + row * width_ * size_of(dtype), dtype, width_);
  }

  // Stores the gradient of that row of `matrix`, given that of its unit vector.
  void store_through_norm(simd::Tile gradient, const Matrix& matrix, OutputPtr result,
                          std::int64_t row) const {
    UnitNorm<float> norm;
    if (params_.normalize) {
      const void* address = address_of(matrix, row);
      const simd::GatheredRows own{&address, 1, width_, matrix.dtype};
      float dot = 0;
      float squares = 0;
      kernels_.score(own, gradient.data, &dot, &squares);
      norm = params_.norm(squares);
      const float along = -norm.along(dot);
      kernels_.add_rows(own, &along, 1, gradient.data);
    }
    store(gradient, 1, norm.inverse, result, matrix.dtype, row);
  }

  // The gradients of the queries and the positives, and the queries' terms.
  void through_queries(Range64 rows) {
    const Buffer values(1, width_);
    const Buffer zeros(1, width_);
    const Matrix directions{{{saved_.directions}, width_}};
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const auto gradient = params_.row_gradient<float>(row);
      if (gradient == 0) {
        store(zeros, 1, 1, params_.grad_query, params_.query.dtype, row);
        if (params_.grad_positives)
          store(zeros, 1, 1, params_.grad_positives, params_.positives.dtype, row);
        continue;
      }
      machine_.load(block_of(directions, row, 1, width_), values);
      store(values, 1, gradient, params_.grad_query, params_.query.dtype, row);
      const float of_positive = -of_dots(row) * saved_.softmaxes[row].negatives;
      if (params_.grad_positives) {
        machine_.load(block_of(params_.query, row, 1, width_), values);
        for (int column = 0; column < width_; ++column) values.data[column] *= of_positive;
        store_through_norm(values, params_.positives, params_.grad_positives, row);
      }
      if (params_.grad_table) list_terms(row, of_positive);
    }
  }

  void list_terms(std::int64_t row, float of_positive) {
    const int count = params_.own_negatives();
    const std::int64_t target = params_.targets[row];
    const std::int64_t start = row * (count + 1);
    const auto source = static_cast<std::uint32_t>(row);
    const float factor = of_dots(row) * saved_.softmaxes[row].factor;
    for (int first = 0; first < count; first += kBatch) {
      const int size = std::min(kBatch, count - first);
      float terms[kBatch];
      for (int j = 0; j < size; ++j) {
        const int item = params_.counted(params_.negative(row, first + j), target);
        items_[start + first + j] = item;
        terms[j] = item == kNoItem ? kNoMaximum<float> : saved_.scores[row * count + first + j];
      }
      exponentiate(terms, size, row, factor);
      for (int j = 0; j < size; ++j) terms_[start + first + j] = {source, terms[j]};
    }
    if (params_.positives) return;
    items_[start + count] = static_cast<int>(target);
    terms_[start + count] = {source, of_positive};
  }

  // Replaces a row's scores by `factor` exp(score - the forward's maximum).
  void exponentiate(float* scores, int count, std::int64_t row, float factor) const {
    // A forward on another back end may have rounded the scores differently.
    const float saved = saved_.softmaxes[row].maximum;
    float maximum = saved;
    kernels_.exponentiate(scores, count, maximum);
    if (maximum != saved) factor *= std::exp(maximum - saved);
    for (int j = 0; j < count; ++j) scores[j] *= factor;
  }

  // The gradients of the unit vectors of a tile of shared negatives, from one part of the queries.
  void sum_shared(std::int64_t first, std::int64_t part) {
    constexpr int kRows = 96;
    SharedNegatives tiles(params_, machine_, kRows);
    const Buffer sums(kSharedTile, width_);
    tiles.load_negatives(first);
    const Range64 all = nth_split(params_.queries, params_.query_parts(), part);
    for (auto row = static_cast<int>(all.begin); row < all.end; row += kRows) {
      const auto rows = static_cast<int>(std::min<std::int64_t>(kRows, all.end - row));
      tiles.load_queries({row, row + rows});
      tiles.score();
      for (int i = 0; i < rows; ++i) {
        if (const float gradient = of_dots(row + i); gradient != 0) {
          exponentiate(tiles.scores[i], tiles.count, row + i,
                       gradient * saved_.softmaxes[row + i].factor);
        } else {
          std::fill_n(tiles.scores[i], kSharedTile, 0.0F);
          std::fill_n(tiles.queries[i], width_, 0.0F);
        }
      }
      machine_.exact.multiply(
          {tiles.scores.block(rows, tiles.count).transposed(), tiles.queries, sums, width_, true});
    }
    if (params_.sums_in_place())
      return store(sums, tiles.count, 1, params_.grad_table, params_.table.dtype, first);
    const std::int64_t start = part * params_.negatives + first;
    store(sums, tiles.count, 1, {shared_sums_.data()}, DType::float32, start);
    for (int j = 0; j < tiles.count; ++j) {
      items_[of_queries_ + start + j] = static_cast<int>(params_.negative(0, first + j));
      terms_[of_queries_ + start + j] = {static_cast<std::uint32_t>(params_.queries + start + j),
                                         1};
    }
  }

  // Leaves the terms of row i between `starts_[i]` and `starts_[i + 1]`.
  void sort_terms() {
    starts_.assign(std::int64_t{params_.items} + 2, 0);
    for (const int item : items_) {
      if (item != kNoItem) ++starts_[std::int64_t{item} + 2];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::vector<Term> sorted(starts_.back());
    for (std::size_t i = 0; i < items_.size(); ++i) {
      if (items_[i] != kNoItem) sorted[starts_[items_[i] + 1]++] = terms_[i];
    }
    terms_ = std::move(sorted);
  }

  void sum_terms(Range64 items) const {
    const Buffer sum(1, width_);
    const Matrix gradients{{params_.grad_table.in(), width_}, params_.table.dtype};
    const bool is_begun = params_.sums_in_place();
    for (std::int64_t item = items.begin; item < items.end; ++item) {
      std::fill_n(sum.data, sum.pitch, 0.0F);
      if (is_begun) {
        machine_.load(block_of(gradients, item, 1, width_), sum);
      } else if (starts_[item] == starts_[item + 1]) {
        store(sum, 1, 1, params_.grad_table, params_.table.dtype, item);
        continue;
      }
      for (std::int64_t first = starts_[item]; first < starts_[item + 1]; first += kBatch)
        add_batch(Range64{first, first + kBatch}.within({0, starts_[item + 1]}), sum.data);
      store_through_norm(sum, params_.table, params_.grad_table, item);
    }
  }

  void add_batch(Range64 terms, float* sum) const {
    const void* addresses[kBatch];
    float coefficients[kBatch];
    for (int i = 0; i < terms.size(); ++i) {
      const std::int64_t source = terms_[terms.begin + i].source;
      coefficients[i] = terms_[terms.begin + i].coefficient;
      addresses[i] = source < params_.queries ? params_.wide_query.at<float>(source)
                                              : &shared_sums_[(source - params_.queries) * width_];
    }
    kernels_.add_rows({addresses, static_cast<int>(terms.size()), width_, DType::float32},
                      coefficients, 1, sum);
  }

  const LossBackwardParams& params_;
  const simd::Machine& machine_;
  simd::LossKernels kernels_;
  Saved<float> saved_;
  int width_;
  std::int64_t of_queries_;  // Terms: each query has one for each own negative, and its positive.
  std::vector<int> items_;   // Of each term, before they are sorted.
  std::vector<Term> terms_;
  std::vector<std::int64_t> starts_;
  std::vector<float> shared_sums_;  // [parts, R, D]
};

}  // namespace

void run(const LossBackwardParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) { Backward(params, machine).run(); });
}

}  // namespace hyperfuse::retrieval::cpu
