// Compiled once for each instruction set.
#include "hstu/encode_positions/simd.hpp"

#include "simd/dropout.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {
namespace {

using Factors = DropoutFactors<hstu::kMaxEncodedWidth>;

template <class T, class Table>
void encode_as(const hstu::EncodeParams& params, Range64 rows) {
  const std::int64_t width = params.width;
  const Floats alpha = splat(params.alpha.as<float>());
  Factors dropout;
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    BadValue checked;
    const hstu::TableRows found = params.positions.of_row(row, checked);
    T* const result = params.result.at<T>(row);
    if (!found.exist()) {
      std::memset(static_cast<void*>(result), 0, width * sizeof(T));
      continue;
    }
    dropout.draw(params.dropout, row, 0, params.width);
    for_each_pair(width, [&](std::int64_t column, auto access) {
      Floats x[2];
      Floats of_position[2] = {};
      Floats of_time[2] = {};
      access.read(params.x.at<T>(row) + column, x[0], x[1]);
      if (const auto* table = params.position_weights.as<Table>())
        access.read(table + found.position * width + column, of_position[0], of_position[1]);
      if (const auto* table = params.time_weights.as<Table>())
        access.read(table + found.bucket * width + column, of_time[0], of_time[1]);
      HF_EACH
      for (int i = 0; i < 2; ++i) {
        x[i] = dropout.apply(column + std::int64_t{i} * kLanes,
                             multiply_add(alpha, x[i], of_position[i] + of_time[i]));
      }
      access.write(result + column, x[0], x[1]);
    });
  }
}

void encode(const hstu::EncodeParams& params, Range64 rows) {
  with_type(params.dtype, [&]<class T>() {
    (params.table_dtype == params.dtype ? encode_as<T, T> : encode_as<T, float>)(params, rows);
  });
}

void add_rows(const hstu::EncodeParams& params, std::span<const int> rows, float* sums) {
  with_type(params.dtype, [&]<class T>() {
    Factors dropout;
    for (const int row : rows) {
      dropout.draw(params.dropout, row, 0, params.width);
      for_each_pair(params.width, [&](std::int64_t column, auto access) {
        Floats first;
        Floats second;
        access.read(params.x.at<T>(row) + column, first, second);
        store(sums + column, load(sums + column) + dropout.apply(column, first),
              load(sums + column + kLanes) + dropout.apply(column + kLanes, second));
      });
    }
  });
}

}  // namespace
}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END

namespace hyperfuse::simd::HF_TARGET {

constinit const EncoderKernels kEncoderKernels{.encode = encode, .add_rows = add_rows};

}  // namespace hyperfuse::simd::HF_TARGET
