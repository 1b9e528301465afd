#include "gpu/tensor_map.hpp"

#include <array>

#include "gpu/driver.hpp"

namespace hyperfuse::gpu {

namespace {

constexpr cuuint64_t kBytes = 2;

// The strides are in bytes, and leave out the first axis.
CUtensorMap encode_map(const void* data, const std::array<cuuint64_t, 5>& sizes,
                       const std::array<cuuint64_t, 4>& strides,
                       const std::array<cuuint32_t, 5>& box) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled", 12000);
  const std::array steps{1U, 1U, 1U, 1U, 1U};
  const CUtensorMapSwizzle swizzle =
      box[0] * kBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), const_cast<void*>(data),
             sizes.data(), strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

}  // namespace

CUtensorMap make_jagged_map(const JaggedRows& tensor, int tile_rows, int tile_columns,
                            int tile_heads) {
  constexpr cuuint64_t kAxis = kRowAxis;
  constexpr cuuint64_t kWrap = cuuint64_t{1} << 34U;  // 2^64 / kAxis
  const cuuint64_t row_bytes = tensor.row_stride * kBytes;
  return encode_map(
      tensor.data,
      {static_cast<cuuint64_t>(tensor.width), kAxis, static_cast<cuuint64_t>(tensor.rows + 1),
       kAxis + 1, static_cast<cuuint64_t>(tensor.heads)},
      {row_bytes, row_bytes, kWrap - row_bytes, tensor.head_stride * kBytes},
      {static_cast<cuuint32_t>(tile_columns), static_cast<cuuint32_t>(tile_rows), 1, 1,
       static_cast<cuuint32_t>(tile_heads)});
}

CUtensorMap make_matrices_map(const Matrices& tensor, int tile_rows) {
  const auto size = static_cast<cuuint64_t>(tensor.size);
  const auto count = [](std::int64_t all, std::int64_t stride) -> cuuint64_t {
    return stride == 0 ? 1 : all;
  };
  const auto bytes = [&](std::int64_t stride) {
    return (stride == 0 ? tensor.row_stride : stride) * kBytes;
  };
  return encode_map(tensor.data,
                    {size, size, count(tensor.heads, tensor.head_stride),
                     count(tensor.sequences, tensor.sequence_stride), 1},
                    {bytes(tensor.row_stride), bytes(tensor.head_stride),
                     bytes(tensor.sequence_stride), bytes(0)},
                    {64, static_cast<cuuint32_t>(tile_rows), 1, 1, 1});
}

CUtensorMap make_matrix_map(InputRows matrix, std::int64_t rows, std::int64_t columns,
                            int tile_rows) {
  const cuuint64_t row_bytes = matrix.stride * kBytes;
  return encode_map(matrix.first.address,
                    {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows), 1, 1, 1},
                    {row_bytes, row_bytes, row_bytes, row_bytes},
                    {64, static_cast<cuuint32_t>(tile_rows), 1, 1, 1});
}

}  // namespace hyperfuse::gpu
