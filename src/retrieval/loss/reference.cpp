// The loss a pair at a time, in double.
#include <map>

#include "retrieval/common/reference.hpp"
#include "retrieval/loss/params.hpp"

namespace hyperfuse::retrieval::reference {
namespace {

void add_scaled(Row& sum, double factor, const Row& row) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * row[i];
}

template <class Real>
class RowLoss {
 public:
  RowLoss(const LossParams& params, int row)
      : query(read_row(params.query, row, params.width)),
        target(params.targets[row]),
        positive(read_row(params.positives ? params.positives : params.table,
                          params.positives ? row : target, params.width)),
        params_(params),
        row_(row) {
    double maximum = kNoMaximum<Real>;
    for_negatives([&](int /*j*/, int /*item*/, const Row& /*negative*/, double score) {
      maximum = std::fmax(maximum, score);
    });
    double sum = 0;
    for_negatives([&](int /*j*/, int /*item*/, const Row& /*negative*/, double score) {
      sum += std::exp(score - maximum);
    });
    loss = finish_softmax(score_of(positive, target), maximum, sum, softmax);
  }

  // Calls body(j, its row of the table, that row's values, its score) for those that count.
  void for_negatives(const auto& body) const {
    for (int j = 0; j < params_.negatives; ++j) {
      const int item = params_.counted(params_.negative(row_, j), target);
      if (item == kNoItem) continue;
      const Row negative = read_row(params_.table, item, params_.width);
      body(j, item, negative, score_of(negative, item));
    }
  }

  double probability(double score) const {
    return softmax.factor * std::exp(score - softmax.maximum);
  }

  // What a row's dot product is multiplied by.
  double scale_of(const Row& item) const {
    return params_.norm(dot(item, item)).inverse * params_.inverse_temperature.as<double>();
  }

  Row query;
  std::int64_t target;
  Row positive;
  Softmax<double> softmax = {};
  double loss = 0;

 private:
  double score_of(const Row& values, std::int64_t item) const {
    return dot(query, values) * scale_of(values) - params_.log_q_of<Real>(item);
  }

  const LossParams& params_;
  int row_;
};

template <class Real>
void forward(const LossForwardParams& params, const Call& call) {
  const Saved<Real> saved = params.saved<Real>();
  std::fill(saved.directions, saved.total_weight, Real{0});
  double losses = 0;
  double total_weight = 0;
  for (int row = 0; row < params.queries; ++row) {
    call.check_interrupt();
    const auto weight = double{params.weight<Real>(row)};
    params.row_losses.as<Real>()[row] = 0;
    if (weight == 0) continue;
    const RowLoss<Real> own(params, row);
    Row direction(params.width);
    add_scaled(direction, -own.softmax.negatives * own.scale_of(own.positive), own.positive);
    own.for_negatives([&](int j, int /*item*/, const Row& negative, double score) {
      add_scaled(direction, own.probability(score) * own.scale_of(negative), negative);
      if (!params.is_shared) saved.scores[std::int64_t{row} * params.negatives + j] = score;
    });
    std::ranges::copy(direction, saved.directions + std::int64_t{row} * params.width);
    const auto& [maximum, factor, negatives] = own.softmax;
    saved.softmaxes[row] = {Real(maximum), Real(factor), Real(negatives)};
    params.row_losses.as<Real>()[row] = weight * own.loss;
    losses += weight * own.loss;
    total_weight += weight;
  }
  params.write_totals<Real>(losses, total_weight);
}

// From the gradient of unit(item) to that of the item.
Row through_norm(const LossParams& params, Row gradient, const Row& item) {
  const UnitNorm<double> norm = params.norm(dot(item, item));
  if (params.normalize) add_scaled(gradient, -norm.along(dot(gradient, item)), item);
  for (double& value : gradient) value *= norm.inverse;
  return gradient;
}

template <class Real>
void backward(const LossBackwardParams& params, const Call& call) {
  const int width = params.width;
  const auto write = [width](OutputPtr result, DType dtype, std::int64_t row, const Row& values) {
    if (result)
      round_into(result.as<std::byte>() + row * width * size_of(dtype), dtype, values.data(),
                 width);
  };
  std::map<std::int64_t, Row> of_units;
  const auto of_unit = [&](std::int64_t item) -> Row& {
    return of_units.try_emplace(item, width).first->second;
  };
  for (int row = 0; row < params.queries; ++row) {
    call.check_interrupt();
    Row of_query(width);
    Row of_positive(width);
    if (const auto gradient = double{params.row_gradient<Real>(row)}; gradient != 0) {
      const RowLoss<Real> own(params, row);
      const Real* direction = params.saved<Real>().directions + std::int64_t{row} * width;
      add_scaled(of_query, gradient, Row(direction, direction + width));
      const double of_dots = gradient * params.inverse_temperature.as<double>();
      add_scaled(params.positives ? of_positive : of_unit(own.target),
                 -of_dots * own.softmax.negatives, own.query);
      if (params.positives) of_positive = through_norm(params, of_positive, own.positive);
      own.for_negatives([&](int /*j*/, int item, const Row& /*negative*/, double score) {
        add_scaled(of_unit(item), of_dots * own.probability(score), own.query);
      });
    }
    write(params.grad_query, params.query.dtype, row, of_query);
    write(params.grad_positives, params.positives.dtype, row, of_positive);
  }
  for (const auto& [item, gradient] : of_units) {
    write(params.grad_table, params.table.dtype, item,
          through_norm(params, gradient, read_row(params.table, item, width)));
  }
}

}  // namespace

void run(const LossForwardParams& params, Call& call) {
  call.enqueue([params, &call](void* /*stream*/) {
    (params.result_dtype == DType::float64 ? forward<double> : forward<float>)(params, call);
  });
}

void run(const LossBackwardParams& params, Call& call) {
  if (params.grad_table)
    call.enqueue_zeros(params.grad_table, std::int64_t{params.items} * params.width,
                       params.table.dtype);
  call.enqueue([params, &call](void* /*stream*/) {
    (params.result_dtype == DType::float64 ? backward<double> : backward<float>)(params, call);
  });
}

}  // namespace hyperfuse::retrieval::reference
