// Compiled once for each instruction set. A group is widened into buffers that stay in L1, so each
// tensor is read or written once.
#include "hstu/norm/simd.hpp"

#include <array>
#include <cmath>

#include "simd/dropout.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {
namespace {

using hstu::kGatedPart, hstu::kGatePart, hstu::kInputPart, hstu::kParts;

HF_INLINE Floats sigmoid(Floats x) { return reciprocal(1 + exp(-x)); }

HF_INLINE Floats silu_derivative(Floats x, Floats gate) {
  return multiply_add(x * gate, 1 - gate, gate);
}

// One group's values in fp32, with zeros up to a multiple of kPair.
class Buffer {
 public:
  HF_INLINE Floats operator[](std::int64_t column) const { return load(values_ + column); }
  HF_INLINE void set(std::int64_t column, Floats values) { store(values_ + column, values); }

  template <class T>
  HF_INLINE void read(const T* row, int size) {
    for_each_pair(size, [&](std::int64_t column, auto access) {
      Floats first;
      Floats second;
      access.read(row + column, first, second);
      store(values_ + column, first, second);
    });
  }

 private:
  alignas(64) float values_[pitch_for(hstu::kMaxNormWidth)];
};

// row[column] = values_at(column), a vector at a time
template <class T>
HF_INLINE void write(T* row, int size, auto values_at) {
  for_each_pair(size, [&](std::int64_t column, auto access) {
    access.write(row + column, values_at(column), values_at(column + kLanes));
  });
}

// The norm of one group after another.
class Normaliser {
 public:
  HF_INLINE Normaliser(const hstu::Norm& norm, NormColumns columns)
      : columns_(columns), size_(norm.size), eps_(norm.eps.as<float>()), rms_(norm.rms) {}

  HF_INLINE void measure(const Buffer& x, int group) {
    first_ = std::int64_t{group} * round_up(size_, kPadding);
    const float mean = rms_ ? 0 : mean_of([&](int column) { return x[column]; });
    const float variance = mean_of([&](int column) {
      const Floats centred = lane_numbers() < size_ - column ? x[column] - mean : Floats{};
      centred_.set(column, centred);
      return centred * centred;
    });
    rstd_ = 1 / std::sqrt(variance + eps_);
  }

  HF_INLINE bool is_finite() const { return rstd_ > 0; }

  // Takes the group for zeros that have no gradient.
  HF_INLINE void clear() {
    for (int column = 0; column < round_up(size_, kPair); column += kLanes)
      centred_.set(column, Floats{});
    rstd_ = 0;
  }

  HF_INLINE Floats normed(std::int64_t column) const {
    return multiply_add(standard(column), weight(column), load(columns_.bias + first_ + column));
  }

  // `grad_at` gives the gradient of `normed`, and is called once for each vector.
  HF_INLINE void measure_gradient(auto grad_at) {
    grad_mean_ = mean_of([&](int column) {
      const Floats grad = grad_at(column);
      if (columns_.grad_weight != nullptr) {
        float* const of_weight = columns_.grad_weight + first_ + column;
        float* const of_bias = columns_.grad_bias + first_ + column;
        store(of_weight, multiply_add(grad, standard(column), load(of_weight)));
        store(of_bias, grad + load(of_bias));
      }
      grad_standard_.set(column, grad * weight(column));
      return grad_standard_[column];
    });
    if (rms_) grad_mean_ = 0;
    grad_slope_ = mean_of([&](int column) { return grad_standard_[column] * standard(column); });
  }

  HF_INLINE Floats grad_x(std::int64_t column) const {
    return multiply_add(standard(column), splat(-grad_slope_),
                        grad_standard_[column] - grad_mean_) *
           rstd_;
  }

 private:
  HF_INLINE Floats standard(std::int64_t column) const { return centred_[column] * rstd_; }
  HF_INLINE Floats weight(std::int64_t column) const {
    return load(columns_.weight + first_ + column);
  }

  HF_INLINE float mean_of(auto terms_at) const {
    Floats sums[2] = {};
    for (int column = 0; column < size_; column += kPair) {
      sums[0] += terms_at(column);
      sums[1] += terms_at(column + kLanes);
    }
    return sum_of_lanes(sums[0] + sums[1]) / static_cast<float>(size_);
  }

  Buffer centred_, grad_standard_;
  NormColumns columns_;
  std::int64_t first_ = 0;  // The group's first entry in `columns_`.
  float rstd_ = 0, grad_mean_ = 0, grad_slope_ = 0;
  int size_;
  float eps_;
  bool rms_;
};

template <class T, class Residual>
void layer_norm_as(const hstu::LayerNormParams& params, NormColumns columns, Range64 rows) {
  const int size = params.norm.size;
  Normaliser normaliser(params.norm, columns);
  Buffer x;
  Buffer other;
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    x.read(params.x.at<Residual>(row), size);
    if (params.update) {
      other.read(params.update.at<T>(row), size);
      write(params.x_new.at<Residual>(row), size, [&](auto at) { return x[at] + other[at]; });
      x.read(params.x_new.at<Residual>(row), size);
    } else if (params.x_new) {
      std::memcpy(params.x_new.at<Residual>(row), params.x.at<Residual>(row),
                  size * sizeof(Residual));
    }
    normaliser.measure(x, 0);
    if (!normaliser.is_finite() && params.spare.holds(row)) normaliser.clear();
    if (!params.is_backward) {
      write(params.y.at<T>(row), size, [&](auto at) { return normaliser.normed(at); });
      continue;
    }
    other.read(params.grad_y.at<T>(row), size);
    normaliser.measure_gradient([&](int at) { return other[at]; });
    if (params.grad_x_new) other.read(params.grad_x_new.at<Residual>(row), size);
    write(params.grad_x.at<Residual>(row), size, [&](auto at) {
      return params.grad_x_new ? normaliser.grad_x(at) + other[at] : normaliser.grad_x(at);
    });
  }
}

void layer_norm(const hstu::LayerNormParams& params, NormColumns columns, Range64 rows) {
  with_type(params.dtype, [&]<class T>() {
    const bool is_mixed = params.residual_dtype != params.dtype;
    (is_mixed ? layer_norm_as<T, float> : layer_norm_as<T, T>)(params, columns, rows);
  });
}

void swish_norm(const hstu::SwishNormParams& params, NormColumns columns, Range64 rows) {
  with_type(params.dtype, [&]<class T>() {
    const int size = params.norm.size;
    Normaliser normaliser(params.norm, columns);
    auto& buffers = thread_memory<std::array<Buffer, 2>>();
    Buffer& x = buffers[0];
    Buffer& grad = buffers[1];
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      T* const result = params.result.at<T>(row);
      x.read(params.x.at<T>(row), size);
      normaliser.measure(x, 0);
      if (!params.grad_y) {
        write(result, size, [&](auto at) { return x[at] * sigmoid(normaliser.normed(at)); });
        continue;
      }
      grad.read(params.grad_y.at<T>(row), size);
      normaliser.measure_gradient([&](int at) {
        const Floats gate = sigmoid(normaliser.normed(at));
        grad.set(at, grad[at] * gate);  // What reaches x beside the norm.
        return grad[at] * x[at] * (1 - gate);
      });
      write(result, size, [&](auto at) { return normaliser.grad_x(at) + grad[at]; });
    }
  });
}

template <class T>
class GatedNorm {
 public:
  HF_INLINE GatedNorm(const hstu::GatedNormParams& params, NormColumns columns)
      : normaliser_(params.norm, columns), params_(params), size_(params.norm.size) {}

  void run(std::int64_t row, int group) {
    x_.read(params_.x.at<T>(row) + offset(group), size_);
    u_.read(params_.u.at<T>(row) + offset(group), size_);
    normaliser_.measure(x_, group);
    for (int at = 0; at < round_up(size_, kPair); at += kLanes) activate(at);
    if (params_.is_backward) return backward(row, group);
    const auto write_part = [&](int part, auto values_at) {
      if (!params_.row.has(part)) return;
      const int segment = params_.segment(part, group);
      dropout_.draw(params_.dropout, params_.dropout_row(row), segment, size_);
      write(params_.y.at<T>(row) + offset(segment), size_,
            [&](auto at) { return dropout_.apply(at, values_at(at)); });
    };
    const bool is_normed = params_.row.is_input_normed;
    write_part(kGatePart, [&](auto at) { return gate_[at]; });
    write_part(kInputPart, [&](auto at) { return is_normed ? normaliser_.normed(at) : x_[at]; });
    write_part(kGatedPart, [&](auto at) { return gate_[at] * normaliser_.normed(at); });
  }

 private:
  HF_INLINE std::int64_t offset(int segment) const { return std::int64_t{segment} * size_; }

  // Fills `gate_`, and replaces u by the gate's derivative.
  HF_INLINE void activate(int at) {
    const Floats u = u_[at];
    if (params_.gate == hstu::Gate::identity) {
      gate_.set(at, u);
      return u_.set(at, splat(1));
    }
    const Floats share = sigmoid(u);
    const bool is_silu = params_.gate == hstu::Gate::silu;
    gate_.set(at, is_silu ? u * share : share);
    if (params_.is_backward) u_.set(at, is_silu ? silu_derivative(u, share) : share * (1 - share));
  }

  HF_INLINE void backward(std::int64_t row, int group) {
    const hstu::GatedRow& parts = params_.row;
    for (int part = 0; part < kParts; ++part) {
      if (!parts.has(part)) continue;
      const int segment = params_.segment(part, group);
      Buffer& grad = grads_[part];
      grad.read(params_.grad_y.at<T>(row) + offset(segment), size_);
      dropout_.draw(params_.dropout, params_.dropout_row(row), segment, size_);
      for (int at = 0; at < size_; at += kLanes) grad.set(at, dropout_.apply(at, grad[at]));
    }
    const auto plus_part = [&](bool is_added, int part, std::int64_t at, Floats values) {
      return is_added ? values + grads_[part][at] : values;
    };
    const Buffer& grad_gated = grads_[kGatedPart];
    normaliser_.measure_gradient([&](int at) {
      return plus_part(parts.is_input_normed, kInputPart, at, grad_gated[at] * gate_[at]);
    });
    write(params_.grad_u.at<T>(row) + offset(group), size_, [&](auto at) {
      return plus_part(parts.has_gate, kGatePart, at, grad_gated[at] * normaliser_.normed(at)) *
             u_[at];
    });
    write(params_.grad_x.at<T>(row) + offset(group), size_, [&](auto at) {
      return plus_part(parts.has_input && !parts.is_input_normed, kInputPart, at,
                       normaliser_.grad_x(at));
    });
  }

  Normaliser normaliser_;
  DropoutFactors<hstu::kMaxNormWidth> dropout_;
  const hstu::GatedNormParams& params_;
  int size_;
  std::array<Buffer, 3 + kParts>& buffers_ = thread_memory<std::array<Buffer, 3 + kParts>>();
  Buffer &x_ = buffers_[0], &u_ = buffers_[1], &gate_ = buffers_[2];
  Buffer* grads_ = &buffers_[3];  // By part.
};

void gated_norm(const hstu::GatedNormParams& params, NormColumns columns, Range64 rows) {
  with_type(params.dtype, [&]<class T>() {
    GatedNorm<T> kernel(params, columns);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for (int group = 0; group < params.norm.groups; ++group) kernel.run(row, group);
    }
  });
}

void silu(const hstu::SiluParams& params, Range64 rows) {
  with_type(params.dtype, [params, rows]<class T>() {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for_each_pair(params.width, [&](std::int64_t column, auto access) {
        Floats x[2];
        Floats grad[2] = {};
        access.read(params.x.at<T>(row) + column, x[0], x[1]);
        if (params.grad_y) access.read(params.grad_y.at<T>(row) + column, grad[0], grad[1]);
        HF_EACH
        for (int i = 0; i < 2; ++i) {
          const Floats gate = sigmoid(x[i]);
          x[i] = params.grad_y ? grad[i] * silu_derivative(x[i], gate) : x[i] * gate;
        }
        access.write(params.result.at<T>(row) + column, x[0], x[1]);
      });
    }
  });
}

void add_rows(const hstu::ColumnSumParams& params, float* sums, Range64 rows) {
  with_type(params.dtype, [params, sums, rows]<class T>() {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for_each_pair(params.width, [&](std::int64_t column, auto access) {
        Floats first;
        Floats second;
        access.read(params.grad_y.at<T>(row) + column, first, second);
        store(sums + column, load(sums + column) + first, load(sums + column + kLanes) + second);
      });
    }
  });
}

}  // namespace
}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END

namespace hyperfuse::simd::HF_TARGET {

constinit const NormKernels kNormKernels{.layer_norm = layer_norm,
                                         .swish_norm = swish_norm,
                                         .gated_norm = gated_norm,
                                         .silu = silu,
                                         .add_rows = add_rows};

}  // namespace hyperfuse::simd::HF_TARGET
