#include "core/parts.hpp"
#include "mhc/backends.hpp"
#include "mhc/cpu/streams.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

void take_dots(const Machine& machine, const Fan& fan, std::int64_t token, Columns columns,
               float* dots) {
  alignas(64) float one[kSlice];
  alignas(64) float other[kSlice];
  machine.widen(array_of(fan.one, fan.one_dtype, 1, fan.width).block(token, columns), {one});
  const auto many = array_of(fan.many, fan.many_dtype, fan.count, fan.width);
  simd::Block row = many.block(token, columns);
  row.rows = 1;
  for (std::int64_t j = 0; j < fan.count; ++j) {
    row.data = many.at(token, j, columns.first);
    machine.widen(row, {other});
    dots[j] = machine.dot(one, other, columns.count);
  }
}

void weigh(const Machine& machine, const Fan& fan, std::int64_t token, Columns columns) {
  const auto one = [&](auto array) {
    return array_of(array, fan.one_dtype, 1, fan.width).rows(token, columns);
  };
  const auto many = [&](auto array) {
    return array_of(array, fan.many_dtype, fan.count, fan.width).rows(token, columns);
  };
  const float* weights = fan.weights.as<float>() + (fan.shared_weights ? 0 : token * fan.count);
  if (fan.copies) machine.combine({one(fan.one), many(fan.copies), columns.count, weights});
  if (fan.sum) machine.combine({many(fan.many), one(fan.sum), columns.count, weights});
}

}  // namespace

void run(const Fan& fan, Call& call) {
  simd::enqueue(call, [fan](const Machine& machine) {
    const Slices slices{fan.width};
    const std::int64_t owners = fan.shared_weights ? 1 : fan.tokens;
    const std::int64_t parts = fan.tokens / owners * slices.count();
    const Parts<float> dots(fan.dots ? owners : 0, parts, fan.count);
    for_each_slice(machine, fan.tokens, slices, fan.count + 1, [&](auto token, auto slice) {
      // First, since it draws all the rows from memory at once.
      weigh(machine, fan, token, slices[slice]);
      if (fan.dots) {
        take_dots(machine, fan, token, slices[slice], dots.at(0, token * slices.count() + slice));
      }
    });
    if (!fan.dots) return;
    for_each_share(machine.threads, owners * fan.count, parts, [&](Interval entries) {
      for (std::int64_t i = entries.begin; i < entries.end; ++i) {
        fan.dots.as<float>()[i] = static_cast<float>(dots.total(i / fan.count, i % fan.count));
      }
    });
  });
}

}  // namespace hyperfuse::mhc::cpu
