// The threads of the operators in hstu/norm/params.hpp.
#include <algorithm>
#include <span>
#include <vector>

#include "core/dtype.hpp"
#include "core/parts.hpp"
#include "hstu/norm/simd.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

// Calls add(sums, some rows) on `count` zeros, and returns the totals. The rows are split by their
// number alone, so the totals do not depend on the threads.
std::vector<double> sum_over_rows(ThreadPool& threads, std::int64_t rows, std::int64_t count,
                                  const std::function<void(float*, Range64)>& add) {
  constexpr std::int64_t kMostParts = 128;
  constexpr std::int64_t kChain = 128;  // The rows that are added in fp32.
  const std::int64_t parts = std::min(ceil_div(rows, kChain), kMostParts);
  const Parts<double> partials(1, parts, count);
  parallel_tasks(threads, parts, [&](std::int64_t part) {
    double* const partial = partials.at(0, part);
    std::fill_n(partial, count, 0);
    std::vector<float> sums;
    for (Range64 left = nth_split(rows, parts, part); left.size() > 0; left.begin += kChain) {
      sums.assign(count, 0);
      add(sums.data(), left.within({0, left.begin + kChain}));
      std::ranges::transform(sums, std::span(partial, count), partial, std::plus{});
    }
  });
  std::vector<double> totals(count);
  for (std::int64_t i = 0; i < count; ++i) totals[i] = partials.total(0, i);
  return totals;
}

// Calls body(a column's index in NormColumns, the index of its weight) for each column.
void for_columns(const Norm& norm, const auto& body) {
  for (int group = 0; group < norm.groups; ++group) {
    const std::int64_t first = std::int64_t{group} * round_up(norm.size, simd::kPadding);
    for (int i = 0; i < norm.size; ++i) body(first + i, norm.has_group_weights ? group : i);
  }
}

template <class Params>
void run_norm(const Params& params, ThreadPool& threads,
              void (*kernel)(const Params&, simd::NormColumns, Range64)) {
  const Norm& norm = params.norm;
  const std::int64_t count = std::int64_t{norm.groups} * round_up(norm.size, simd::kPadding);
  std::vector<float> weight(count);
  std::vector<float> bias(count);
  for_columns(norm, [&](std::int64_t column, int index) {
    weight[column] = norm.weight ? static_cast<float>(norm.weight.as<double>()[index]) : 1;
    bias[column] = norm.bias ? static_cast<float>(norm.bias.as<double>()[index]) : 0;
  });
  if (!norm.has_weight_gradients()) {
    return parallel_for(threads, norm.rows, 4 * count,
                        [&](Range64 rows) { kernel(params, {weight.data(), bias.data()}, rows); });
  }
  const std::vector<double> totals =
      sum_over_rows(threads, norm.rows, 2 * count, [&](float* sums, Range64 rows) {
        kernel(params, {weight.data(), bias.data(), sums, sums + count}, rows);
      });
  const auto write = [&](OutputPtr target, const double* by_column) {
    std::vector<double> sums(norm.weight_count());
    for_columns(norm, [&](std::int64_t column, int index) { sums[index] += by_column[column]; });
    if (target) round_into(target.address, norm.weight_dtype, sums.data(), std::ssize(sums));
  };
  write(norm.grad_weight, totals.data());
  write(norm.grad_bias, totals.data() + count);
}

}  // namespace

void run(const LayerNormParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    run_norm(params, machine.threads, simd::norm_kernels(machine.backend).layer_norm);
  });
}

void run(const SwishNormParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    run_norm(params, machine.threads, simd::norm_kernels(machine.backend).swish_norm);
  });
}

void run(const GatedNormParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    run_norm(params, machine.threads, simd::norm_kernels(machine.backend).gated_norm);
  });
}

void run(const SiluParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    parallel_for(machine.threads, params.rows, 4 * params.width,
                 [&](Range64 rows) { simd::norm_kernels(machine.backend).silu(params, rows); });
  });
}

void run(const ColumnSumParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    const std::vector<double> totals =
        sum_over_rows(machine.threads, params.rows, round_up(params.width, simd::kPadding),
                      [&](float* sums, Range64 rows) {
                        simd::norm_kernels(machine.backend).add_rows(params, sums, rows);
                      });
    round_into(params.grad_bias.address, params.bias_dtype, totals.data(), params.width);
  });
}

}  // namespace hyperfuse::hstu::cpu
