#include "gpu/tensor_map.hpp"

#include <array>

#include "gpu/driver.hpp"

namespace hyperfuse::gpu {

CUtensorMap make_jagged_map(const JaggedRows& tensor, int tile_rows, int tile_columns, int tile_heads) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled", 12000);
  constexpr cuuint64_t kBytes = 2;
  const cuuint64_t row_bytes = tensor.row_stride * kBytes;

  constexpr cuuint64_t kAxis = kRowAxis;
  constexpr cuuint64_t kWrap = cuuint64_t{1} << 34U;  // 2^64 / kAxis
  const std::array sizes{static_cast<cuuint64_t>(tensor.width), kAxis,
                         static_cast<cuuint64_t>(tensor.rows + 1), kAxis + 1,
                         static_cast<cuuint64_t>(tensor.heads)};
  const std::array strides{row_bytes, row_bytes, kWrap - row_bytes, tensor.head_stride * kBytes};
  const std::array box{static_cast<cuuint32_t>(tile_columns), static_cast<cuuint32_t>(tile_rows),
                       1U, 1U, static_cast<cuuint32_t>(tile_heads)};
  const std::array steps{1U, 1U, 1U, 1U, 1U};
  const CUtensorMapSwizzle swizzle =
      tile_columns * kBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;

  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), const_cast<void*>(tensor.data),
             sizes.data(), strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

}  // namespace hyperfuse::gpu
