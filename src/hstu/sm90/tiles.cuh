// Swizzled shared-memory tiles, written by TMA and read by wgmma.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/launch.cuh"
#include "gpu/tensor_map.hpp"
#include "hstu/gpu/mainloop.hpp"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace hyperfuse::hstu::sm90 {

inline gpu::JaggedRows jagged_rows(const AttentionParams& problem, const Operands& side, int operand) {
  const HeadRows& rows = side.operands[operand];
  const int width = operand == 0 ? problem.qk_size : problem.v_size;
  return {rows.data, side.rows, problem.heads, width, rows.row_stride, rows.head_stride};
}

// 16-bit values, stored as panels of at most 64 columns: one TMA box each.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanelColumns = kColumns < 64 ? kColumns : 64;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  std::byte panels[kPanels][kPanelBytes];

  static CUtensorMap map_of(const gpu::JaggedRows& tensor, int heads = 1) {
    return gpu::make_jagged_map(tensor, kRows, kPanelColumns, heads);
  }

  HF_DEVICE void load(const CUtensorMap& map, int row, int rows_left, int head,
                      ptx::Barrier& loaded) {
    loaded.arrive_and_expect_tx(sizeof(panels));
    HF_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_load(panels[panel], map,
                    gpu::jagged_tile(kRows, row, rows_left, head, panel * kPanelColumns).axes,
                    loaded);
    }
  }

  HF_DEVICE void store(const CUtensorMap& map, int row, int rows_left, int head, int column) const {
    HF_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_store(
          map, gpu::jagged_tile(kRows, row, rows_left, head, column + panel * kPanelColumns).axes,
          panels[panel]);
    }
    ptx::tma_store_commit();
  }

  // This lane's address for ldmatrix or stmatrix on the 16 x 16 block there.
  HF_DEVICE std::uint32_t block_address(int first_row, int first_column) const {
    const int lane = gpu::lane_index();
    const int row = first_row + lane % 16;
    const int unit = first_column % kPanelColumns / 8 + lane / 16;
    const int swizzle = kRowBytes == 128 ? lane % 8 : lane / 2 % 4;
    return ptx::shared_address(panels[first_column / kPanelColumns]) + row * kRowBytes +
           (unit ^ swizzle) * 16;
  }

  HF_DEVICE std::uint64_t descriptor(int first_row = 0) const {
    return ptx::matrix_descriptor<kRowBytes>(ptx::shared_address(panels) + first_row * kRowBytes,
                                             kPanelBytes);
  }

  // These advance a descriptor along the GEMM's K axis.
  static HF_DEVICE std::uint64_t at_column(std::uint64_t descriptor, int column) {
    return ptx::advanced(descriptor,
                         column / kPanelColumns * kPanelBytes + column % kPanelColumns * 2);
  }

  static HF_DEVICE std::uint64_t at_row(std::uint64_t descriptor, int row) {
    return ptx::advanced(descriptor, row * kRowBytes);
  }
};

}  // namespace hyperfuse::hstu::sm90
