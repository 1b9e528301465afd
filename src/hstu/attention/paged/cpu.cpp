#include "hstu/attention/paged/cpu.hpp"

#include <array>
#include <bit>

#include "core/dtype.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

void widen_fp8(const simd::Block& source, float scale, simd::Tile target) {
  static const auto values = [] {
    std::array<float, 256> table{};
    for (unsigned bits = 0; bits < table.size(); ++bits) {
      const auto value = std::bit_cast<Float8>(static_cast<std::uint8_t>(bits));
      table[bits] = static_cast<float>(static_cast<double>(value));
    }
    return table;
  }();
  for (int row = 0; row < source.rows; ++row) {
    const auto* bytes = static_cast<const std::uint8_t*>(source.data) + row * source.row_stride;
    float* wide = target[row];
    for (int i = 0; i < source.columns; ++i)
      wide[i] = scale * values[bytes[i * source.column_stride]];
  }
}

}  // namespace

void load_from_pages(const simd::Machine& machine, const AttentionParams& problem,
                     const Pages& pages, const Sequence& sequence, int kv_head, Range keys,
                     int width, simd::Tile target) {
  const PageTable& table = problem.batch.page_table;
  const DType dtype = problem.pages.dtype;
  for (int key = keys.begin; key < keys.end;) {
    const int rows = smaller(table.page_size() - table.row_in_page(key), keys.end - key);
    const std::int64_t first = pages.offset(table, sequence.index, key, kv_head);
    const simd::Block block{static_cast<const std::byte*>(pages.data) + first * size_of(dtype),
                            dtype,
                            rows,
                            width,
                            pages.row_stride,
                            pages.column_stride};
    if (problem.pages.is_fp8()) {
      widen_fp8(block, pages.scale(kv_head), target.from_row(key - keys.begin));
    } else {
      machine.load(block, target.from_row(key - keys.begin));
    }
    key += rows;
  }
}

}  // namespace hyperfuse::hstu::cpu
