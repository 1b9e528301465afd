// The norms, SiLU and `bias_gradient`, as plain loops in double.
#include <utility>
#include <vector>

#include "core/dtype.hpp"
#include "hstu/norm/params.hpp"
#include "math/functions.hpp"

namespace hyperfuse::hstu::reference {
namespace {

using Values = std::vector<double>;

// Some columns of one row.
struct Place {
  std::int64_t row, column, count;
};

// Zeros if the matrix is absent.
Values read(InputRows matrix, DType dtype, Place place) {
  Values values(place.count);
  with_host_type(dtype, [&]<class T>() {
    for (std::int64_t i = 0; matrix && i < place.count; ++i) {
      values[i] = static_cast<double>(matrix.at<T>(place.row)[place.column + i]);
    }
  });
  return values;
}

void write(OutputRows matrix, DType dtype, Place place, const Values& values) {
  with_host_type(dtype, [&]<class T>() {
    round_into(matrix.at<T>(place.row) + place.column, dtype, values.data(), place.count);
  });
}

double silu(double x) { return x * math::sigmoid(x); }

double silu_derivative(double x) {
  const double gate = math::sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

double gate_of(Gate gate, double u) {
  if (gate == Gate::identity) return u;
  return gate == Gate::silu ? silu(u) : math::sigmoid(u);
}

double gate_derivative(Gate gate, double u) {
  if (gate == Gate::identity) return 1;
  return gate == Gate::silu ? silu_derivative(u) : math::sigmoid(u) * math::sigmoid(-u);
}

// The norm of one group after another, and the sums of its weights' gradients.
class Normaliser {
 public:
  explicit Normaliser(const Norm& norm)
      : norm_(norm), grad_weight_(norm.weight_count()), grad_bias_(norm.weight_count()) {}

  Values forward(const Values& x, int group, const SpareRows& spare = {}, std::int64_t row = 0) {
    group_ = group;
    standard_ = x;
    const double mean = norm_.rms ? 0 : mean_of([&](int i) { return x[i]; });
    for (double& value : standard_) value -= mean;
    rstd_ = math::rsqrt(mean_of([&](int i) { return standard_[i] * standard_[i]; }) +
                        norm_.eps.as<double>());
    if (!(rstd_ > 0) && spare.holds(row)) {
      standard_.assign(norm_.size, 0);
      rstd_ = 0;
    }
    Values y(norm_.size);
    for (int i = 0; i < norm_.size; ++i) {
      standard_[i] *= rstd_;
      y[i] = standard_[i] * weight(i) + (norm_.bias ? norm_.bias.as<double>()[index(i)] : 0);
    }
    return y;
  }

  // Adds the gradients of the last `forward`.
  void add_backward(const Values& grad_y, Values& grad_x) {
    const double mean = norm_.rms ? 0 : mean_of([&](int i) { return grad_y[i] * weight(i); });
    const double slope = mean_of([&](int i) { return grad_y[i] * weight(i) * standard_[i]; });
    for (int i = 0; i < norm_.size; ++i) {
      grad_x[i] += (grad_y[i] * weight(i) - mean - standard_[i] * slope) * rstd_;
      grad_weight_[index(i)] += grad_y[i] * standard_[i];
      grad_bias_[index(i)] += grad_y[i];
    }
  }

  void write_weight_gradients() const {
    const auto write = [&](OutputPtr target, const Values& sums) {
      if (target) round_into(target.address, norm_.weight_dtype, sums.data(), std::ssize(sums));
    };
    write(norm_.grad_weight, grad_weight_);
    write(norm_.grad_bias, grad_bias_);
  }

 private:
  int index(int column) const { return norm_.has_group_weights ? group_ : column; }
  double weight(int column) const {
    return norm_.weight ? norm_.weight.as<double>()[index(column)] : 1;
  }

  double mean_of(const auto& term) const {
    double sum = 0;
    for (int i = 0; i < norm_.size; ++i) sum += term(i);
    return sum / norm_.size;
  }

  const Norm& norm_;
  Values grad_weight_, grad_bias_;
  int group_ = 0;
  Values standard_;  // With mean 0 and variance 1.
  double rstd_ = 0;
};

void run_group(const LayerNormParams& params, Normaliser& normaliser, std::int64_t row, int group) {
  const Place place{row, 0, params.norm.size};
  Values x = read(params.x, params.residual_dtype, place);
  if (params.x_new) {
    const Values update = read(params.update, params.dtype, place);
    for (int i = 0; i < params.norm.size; ++i) x[i] += update[i];
    write(params.x_new, params.residual_dtype, place, x);
    x = read({params.x_new.first.in(), params.x_new.stride}, params.residual_dtype, place);
  }
  const Values y = normaliser.forward(x, group, params.spare, row);
  if (!params.is_backward) return write(params.y, params.dtype, place, y);
  Values grad_x = read(params.grad_x_new, params.residual_dtype, place);
  normaliser.add_backward(read(params.grad_y, params.dtype, place), grad_x);
  write(params.grad_x, params.residual_dtype, place, grad_x);
}

void run_group(const SwishNormParams& params, Normaliser& normaliser, std::int64_t row, int group) {
  const Place place{row, 0, params.norm.size};
  const Values x = read(params.x, params.dtype, place);
  const Values grad_y = read(params.grad_y, params.dtype, place);
  const Values normed = normaliser.forward(x, group);
  Values result(place.count);
  Values grad_normed(place.count);
  for (int i = 0; i < params.norm.size; ++i) {
    result[i] = (params.grad_y ? grad_y[i] : x[i]) * math::sigmoid(normed[i]);
    grad_normed[i] = grad_y[i] * x[i] * gate_derivative(Gate::sigmoid, normed[i]);
  }
  if (params.grad_y) normaliser.add_backward(grad_normed, result);
  write(params.result, params.dtype, place, result);
}

Values dropped(Values values, const Dropout& dropout, std::int64_t row, int segment) {
  for (int i = 0; dropout && i < std::ssize(values); ++i) {
    Philox bits = Dropout::counter(row, segment, i);
    bits.encrypt(dropout.key());
    values[i] *= dropout.factor<double>(bits.half_word(i % Dropout::kRun));
  }
  return values;
}

void run_group(const GatedNormParams& params, Normaliser& normaliser, std::int64_t row, int group) {
  const int size = params.norm.size;
  const auto place_of = [&](int segment) { return Place{row, std::int64_t{segment} * size, size}; };
  const Values x = read(params.x, params.dtype, place_of(group));
  const Values u = read(params.u, params.dtype, place_of(group));
  const Values normed = normaliser.forward(x, group);
  const bool is_normed = params.row.is_input_normed;
  Values parts[kParts] = {Values(size), Values(size), Values(size)};
  for (int i = 0; !params.is_backward && i < size; ++i) {
    parts[kGatePart][i] = gate_of(params.gate, u[i]);
    parts[kInputPart][i] = is_normed ? normed[i] : x[i];
    parts[kGatedPart][i] = parts[kGatePart][i] * normed[i];
  }
  for (int part = 0; part < kParts; ++part) {
    if (!params.row.has(part)) continue;
    const int segment = params.segment(part, group);
    if (params.is_backward) parts[part] = read(params.grad_y, params.dtype, place_of(segment));
    parts[part] = dropped(parts[part], params.dropout, params.dropout_row(row), segment);
    if (!params.is_backward) write(params.y, params.dtype, place_of(segment), parts[part]);
  }
  if (!params.is_backward) return;
  auto& [grad_u, grad_x, grad_normed] = parts;
  for (int i = 0; i < size; ++i) {
    grad_u[i] = (grad_u[i] + grad_normed[i] * normed[i]) * gate_derivative(params.gate, u[i]);
    grad_normed[i] *= gate_of(params.gate, u[i]);
    if (is_normed) grad_normed[i] += std::exchange(grad_x[i], 0);
  }
  normaliser.add_backward(grad_normed, grad_x);
  write(params.grad_u, params.dtype, place_of(group), grad_u);
  write(params.grad_x, params.dtype, place_of(group), grad_x);
}

void run_groups(const auto& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    Normaliser normaliser(params.norm);
    for (std::int64_t row = 0; row < params.norm.rows; ++row) {
      for (int group = 0; group < params.norm.groups; ++group)
        run_group(params, normaliser, row, group);
    }
    normaliser.write_weight_gradients();
  });
}

}  // namespace

void run(const LayerNormParams& params, Call& call) { run_groups(params, call); }
void run(const SwishNormParams& params, Call& call) { run_groups(params, call); }
void run(const GatedNormParams& params, Call& call) { run_groups(params, call); }

void run(const SiluParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    for (Place place{0, 0, params.width}; place.row < params.rows; ++place.row) {
      Values values = read(params.x, params.dtype, place);
      const Values grad_y = read(params.grad_y, params.dtype, place);
      for (std::int64_t i = 0; i < params.width; ++i) {
        values[i] = params.grad_y ? grad_y[i] * silu_derivative(values[i]) : silu(values[i]);
      }
      write(params.result, params.dtype, place, values);
    }
  });
}

void run(const ColumnSumParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    Values sums(params.width);
    for (Place place{0, 0, params.width}; place.row < params.rows; ++place.row) {
      const Values row = read(params.grad_y, params.dtype, place);
      for (std::int64_t i = 0; i < params.width; ++i) sums[i] += row[i];
    }
    round_into(params.grad_bias.address, params.bias_dtype, sums.data(), params.width);
  });
}

}  // namespace hyperfuse::hstu::reference
