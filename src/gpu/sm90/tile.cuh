// Swizzled shared-memory tiles, written by TMA and read by wgmma.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/launch.cuh"
#include "gpu/tensor_map.hpp"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace hyperfuse::gpu::sm90 {

inline constexpr int kMmaK = 16;  // The K extent of one mma or wgmma.

// 16-bit values, stored as panels of at most 64 columns: one TMA box each.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanelColumns = kColumns < 64 ? kColumns : 64;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  std::byte panels[kPanels][kPanelBytes];

  static CUtensorMap map_of(const JaggedRows& tensor, int heads = 1) {
    return make_jagged_map(tensor, kRows, kPanelColumns, heads);
  }

  HF_DEVICE void load(const CUtensorMap& map, int row, int rows_left, int head,
                      ptx::Barrier& loaded) {
    loaded.arrive_and_expect_tx(sizeof(panels));
    HF_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_load(panels[panel], map,
                    jagged_tile(kRows, row, rows_left, head, panel * kPanelColumns).axes, loaded);
    }
  }

  HF_DEVICE void store(const CUtensorMap& map, int row, int rows_left, int head, int column) const {
    HF_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_store(map,
                     jagged_tile(kRows, row, rows_left, head, column + panel * kPanelColumns).axes,
                     panels[panel]);
    }
    ptx::tma_store_commit();
  }

  // The row's 16 bytes of that number.
  HF_DEVICE void* unit(int row, int number) {
    constexpr unsigned kUnits = kRowBytes / 16;
    const unsigned swizzle = static_cast<unsigned>(row) / (8 / kUnits) % kUnits;
    return &panels[number / kUnits][row * kRowBytes + (number % kUnits ^ swizzle) * 16];
  }

  // This lane's address for ldmatrix or stmatrix on the 16 x 16 block there.
  HF_DEVICE std::uint32_t block_address(int first_row, int first_column) const {
    return lane_address(first_row + lane_index() % 16, first_column, lane_index() / 16);
  }

  // The same for the first 16 rows, in the order of two B operands. mma needs each in a pair of
  // neighbouring registers.
  HF_DEVICE std::uint32_t b_operand_address(int first_column) const {
    const int lane = lane_index();
    return lane_address(lane / 16 * 8 + lane % 8, first_column, lane / 8 % 2);
  }

  // Returns the address `units` times 16 bytes past that column. Modulo 8, `row` is the lane.
  HF_DEVICE std::uint32_t lane_address(int row, int column, int units) const {
    const int swizzle = kRowBytes == 128 ? lane_index() % 8 : lane_index() / 2 % 4;
    return ptx::shared_address(panels[column / kPanelColumns]) + row * kRowBytes +
           ((column % kPanelColumns / 8 + units) ^ swizzle) * 16;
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

}  // namespace hyperfuse::gpu::sm90
