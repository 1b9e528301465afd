#include "mhc/common/cpu.hpp"
#include "core/parts.hpp"
#include "mhc/broadcast/params.hpp"

namespace hyperfuse::mhc::cpu {
namespace {

void take_dots(const Machine& machine, const BroadcastParams& params, std::int64_t token,
               Columns columns, float* dots) {
  alignas(64) float row[kTileColumns];
  alignas(64) float other[kTileColumns];
  machine.widen(array_of(params.row, params.row_dtype, 1, params.width).block(token, columns),
                {row});
  const auto streams = array_of(params.streams, params.streams_dtype, params.count, params.width);
  simd::Block stream = streams.block(token, columns);
  stream.rows = 1;
  for (std::int64_t j = 0; j < params.count; ++j) {
    stream.data = streams.at(token, j, columns.first);
    machine.widen(stream, {other});
    dots[j] = machine.dot(row, other, columns.count);
  }
}

void weigh(const Machine& machine, const BroadcastParams& params, std::int64_t token,
           Columns columns) {
  const auto row = [&](auto array) {
    return array_of(array, params.row_dtype, 1, params.width).rows(token, columns);
  };
  const auto streams = [&](auto array) {
    return array_of(array, params.streams_dtype, params.count, params.width).rows(token, columns);
  };
  const float* weights =
      params.weights.as<float>() + (params.shared_weights ? 0 : token * params.count);
  if (params.copies)
    machine.combine({row(params.row), streams(params.copies), columns.count, weights});
  if (params.sum)
    machine.combine({streams(params.streams), row(params.sum), columns.count, weights});
}

}  // namespace

void run(const BroadcastParams& params, Call& call) {
  simd::enqueue(call, [params](const Machine& machine) {
    const ColumnTiles tiles{params.width};
    const std::int64_t owners = params.shared_weights ? 1 : params.tokens;
    const std::int64_t parts = params.tokens / owners * tiles.count();
    const Parts<float> dots(params.dots ? owners : 0, parts, params.count);
    for_each_tile(machine, params.tokens, tiles, params.count + 1, [&](auto token, auto tile) {
      // This goes first, since it reads all the streams from memory in parallel.
      weigh(machine, params, token, tiles[tile]);
      if (params.dots) {
        take_dots(machine, params, token, tiles[tile], dots.at(0, token * tiles.count() + tile));
      }
    });
    if (!params.dots) return;
    parallel_for(machine.threads, owners * params.count, parts, [&](Range64 entries) {
      for (std::int64_t i = entries.begin; i < entries.end; ++i) {
        params.dots.as<float>()[i] =
            static_cast<float>(dots.total(i / params.count, i % params.count));
      }
    });
  });
}

}  // namespace hyperfuse::mhc::cpu
