// The encoder and its backward, as plain loops in double.
#include <vector>

#include "core/dtype.hpp"
#include "hstu/encode_positions/params.hpp"

namespace hyperfuse::hstu::reference {
namespace {

double dropout_factor(const Dropout& dropout, std::int64_t row, int column) {
  if (!dropout) return 1;
  Philox bits = Dropout::counter(row, 0, column);
  bits.encrypt(dropout.key());
  return dropout.factor<double>(bits.half_word(column % Dropout::kRun));
}

template <class T>
void encode_row(const EncodeParams& params, std::int64_t row) {
  BadValue checked;
  const TableRows found = params.positions.of_row(row, checked);
  for (int column = 0; column < params.width; ++column) {
    const auto entry = [&](InputPtr table, std::int64_t index) {
      return table ? table.as<double>()[index * params.width + column] : 0;
    };
    double value = found.otherwise();
    if (found.exist()) {
      value = params.alpha.as<double>() * static_cast<double>(params.x.at<T>(row)[column]) +
              entry(params.position_weights, found.position) +
              entry(params.time_weights, found.bucket);
      value *= dropout_factor(params.dropout, row, column);
    }
    params.result.at<T>(row)[column] = static_cast<T>(value);
  }
}

// `sums` is [keys + 1, width].
template <class T>
void add_row(const TableGradientsParams& params, std::int64_t row, std::vector<double>& sums) {
  const EncodeParams& rows = params.rows;
  BadValue checked;
  const TableRows found = rows.positions.of_row(row, checked);
  for (int table = 0; table < params.tables(); ++table) {
    for (int column = 0; column < rows.width; ++column) {
      sums[std::int64_t{params.key_of(found, table)} * rows.width + column] +=
          static_cast<double>(rows.x.at<T>(row)[column]) *
          dropout_factor(rows.dropout, row, column);
    }
  }
}

}  // namespace

void run(const EncodeParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    with_host_type(params.dtype, [&]<class T>() {
      for (std::int64_t row = 0; row < params.positions.rows; ++row) encode_row<T>(params, row);
    });
  });
}

void run(const TableGradientsParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    const EncodeParams& rows = params.rows;
    const std::int64_t width = rows.width;
    std::vector<double> sums((params.keys() + 1) * width);
    with_host_type(rows.dtype, [&]<class T>() {
      for (std::int64_t row = 0; row < rows.positions.rows; ++row) add_row<T>(params, row, sums);
    });
    with_host_type(rows.table_dtype, [&]<class T>() {
      for (int key = 0; key < params.keys(); ++key)
        round_into(params.gradient_of<T>(key), rows.table_dtype, &sums[key * width], width);
    });
  });
}

}  // namespace hyperfuse::hstu::reference
