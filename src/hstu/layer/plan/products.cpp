#include "hstu/layer/plan/products.hpp"

#include <algorithm>

#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/offsets.hpp"
#include "gpu/gemm_tile.hpp"
#include "hstu/layer/plan/views.hpp"

namespace hyperfuse::hstu {
namespace {

using gpu::GemmTile;

// Smaller products are faster with the library's choice of tiles, and a pass of their own.
constexpr std::int64_t kLeastElements = std::int64_t{1} << 24;
constexpr int kUnit = kAlignment / 2;

template <class Params>
struct Product {
  Device device;
  KernelChoice kernel;
  Params params;
};

template <class Params>
void plan(const Product<Params>& product, Call& call) {
  call.run_on(product.device);
  call.choose(product.kernel);
  if constexpr (kCudaBuilt && std::is_same_v<Params, LinearParams>) {
    sm80::run(product.params, call);
  } else if constexpr (kSm90Built) {
    sm90::run(product.params, call);
  }
}

OutputPtr address_of(const std::optional<Input>& result) {
  return {result ? const_cast<void*>(result->data) : nullptr};
}

OutputRows rows_of_result(const std::optional<Input>& result) {
  return {address_of(result), result ? result->sizes[1] : 0};
}

InputRows rows_of(const Input& matrix) { return {{matrix.data}, stride_of(matrix, 0)}; }

LinearParams small_product(const Input& a, const Input& b, const Input& out) {
  const auto factor = [](const Input& matrix) {
    return LinearParams::Factor{static_cast<const float*>(matrix.data), stride_of(matrix, 0),
                                stride_of(matrix, 1), static_cast<int>(matrix.sizes[0])};
  };
  return {.a = factor(a),
          .b = factor(b),
          .columns = static_cast<int>(a.sizes[1]),
          .out = address_of(out).as<float>()};
}

void run_small(const LinearParams& params, Device device, const Runner& runner) {
  run(Product<LinearParams>{device, {Backend::cuda, "linear_tf32"}, params}, runner);
}

// Whether TMA and 16-byte loads can read it.
bool has_aligned_rows(const Input& matrix) {
  return stride_of(matrix, 1) == 1 && matrix.sizes[1] % kUnit == 0 &&
         stride_of(matrix, 0) >= matrix.sizes[1] && rows_of(matrix).is_aligned_to(kAlignment, 2) &&
         std::max(matrix.sizes[0], stride_of(matrix, 0)) <= kMaxCount;
}

// 0 unless a product of `x` with that many columns is one for Hopper's kernels.
int multiprocessors_for(const Input& x, std::int64_t width) {
  if constexpr (kCudaBuilt) {
    if (x.sizes[0] * width >= kLeastElements && size_of(x.dtype) == 2 && has_aligned_rows(x) &&
        width % kUnit == 0 && backend_limit(x.device).backend == Backend::sm90) {
      const int count = gpu::devices()[x.device.index].multiprocessors;
      return count >= GemmTile::kCluster ? count : 0;
    }
  }
  return 0;
}

// As many as give each multiprocessor one block; 0 if the weight has more tiles than that.
std::int64_t splits_of(const LinearGradients& gradients) {
  const Shape& sizes = gradients.of_weight.sizes;
  const int clusters = multiprocessors_for(gradients.x, sizes[0]) / GemmTile::kCluster;
  if (clusters == 0) return 0;
  return std::min(clusters / GemmTile::count(sizes[0], sizes[1]),
                  ceil_div(gradients.x.sizes[0], GemmTile::kK));
}

}  // namespace

void run_small(const Linear& linear, const Runner& runner) {
  LinearParams params = small_product(linear.x, linear.weight, linear.out);
  if (linear.bias) {
    params.bias = static_cast<const float*>(linear.bias->data);
    params.bias_stride = stride_of(*linear.bias, 0);
  }
  if (linear.activated) {
    params.activated = address_of(linear.activated).as<float>();
    params.first_activated = static_cast<int>(linear.out.sizes[1] - linear.activated->sizes[1]);
  }
  run_small(params, linear.x.device, runner);
}

void run_small(const LinearGradients& gradients, const Runner& runner) {
  LinearParams params =
      small_product(transposed(gradients.grad), transposed(gradients.x), gradients.of_weight);
  params.is_split = true;
  params.row_sums = address_of(gradients.of_bias).as<float>();
  run_small(params, gradients.x.device, runner);
}

bool suits_hopper(const Linear& linear) {
  constexpr double kLeastEfficiency = 0.75;
  const Input& x = linear.x;
  const std::int64_t width = linear.weight.sizes[0];
  const int multiprocessors = multiprocessors_for(x, width);
  return multiprocessors > 0 &&
         GemmTile::efficiency(x.sizes[0], width, 1, multiprocessors) >= kLeastEfficiency &&
         (has_aligned_rows(linear.weight) || has_aligned_rows(transposed(linear.weight))) &&
         (!linear.bias || (is_aligned(linear.bias->data) && stride_of(*linear.bias, 0) == 1)) &&
         (!linear.residual ||
          (linear.residual->dtype == x.dtype && has_aligned_rows(*linear.residual)));
}

bool suits_hopper(const LinearGradients& gradients) {
  constexpr double kLeastEfficiency = 0.85;
  const Shape& sizes = gradients.of_weight.sizes;
  const std::int64_t splits = gradients.of_bias ? splits_of(gradients) : 0;
  return splits > 0 && has_aligned_rows(gradients.grad) &&
         GemmTile::efficiency(sizes[0], sizes[1], splits,
                              multiprocessors_for(gradients.x, sizes[0])) >= kLeastEfficiency;
}

void run_on_hopper(const Linear& linear, const Runner& runner) {
  const bool is_transposed = !has_aligned_rows(linear.weight);
  const auto width = static_cast<int>(linear.weight.sizes[0]);
  const OutputRows activated = rows_of_result(linear.activated);
  const FusedLinearParams params{
      .dtype = linear.x.dtype,
      .rows = static_cast<int>(linear.x.sizes[0]),
      .width = width,
      .depth = static_cast<int>(linear.x.sizes[1]),
      .x = rows_of(linear.x),
      .weight = rows_of(is_transposed ? transposed(linear.weight) : linear.weight),
      .is_weight_transposed = is_transposed,
      .bias = {linear.bias ? linear.bias->data : nullptr},
      .residual = linear.residual ? rows_of(*linear.residual) : InputRows{},
      .out = rows_of_result(linear.out),
      .out_width = static_cast<int>(linear.out.sizes[1]),
      .activated = activated,
      .first_activated = width - static_cast<int>(activated.stride)};
  const KernelChoice kernel{Backend::sm90, linear.residual ? "linear_residual" : "linear_silu"};
  run(Product<FusedLinearParams>{linear.x.device, kernel, params}, runner);
}

void run_on_hopper(const LinearGradients& gradients, const Runner& runner) {
  const Input& x = gradients.x;
  const WeightGradientParams params{.dtype = x.dtype,
                                    .rows = static_cast<int>(x.sizes[0]),
                                    .width = static_cast<int>(gradients.grad.sizes[1]),
                                    .depth = static_cast<int>(x.sizes[1]),
                                    .splits = static_cast<int>(splits_of(gradients)),
                                    .x = rows_of(x),
                                    .grad = rows_of(gradients.grad),
                                    .grad_weight = address_of(gradients.of_weight),
                                    .grad_bias = address_of(gradients.of_bias)};
  run(Product<WeightGradientParams>{x.device, {Backend::sm90, "linear_gradients"}, params}, runner);
}

}  // namespace hyperfuse::hstu
