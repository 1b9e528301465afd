#include <algorithm>
#include <cmath>

#include "core/dtype.hpp"
#include "core/parallel.hpp"
#include "hstu/target_rows/params.hpp"

namespace hyperfuse::hstu::reference {
namespace {

template <class T>
void move_row(const MoveRowsParams& params, std::int64_t i) {
  const std::int64_t row = params.rows[i];
  if (!params.exists(row)) {
    if (!params.adds) std::fill_n(params.to.at<T>(i), params.width, static_cast<T>(NAN));
  } else if (!params.adds) {
    std::copy_n(params.from.at<T>(row), params.width, params.to.at<T>(i));
  } else {
    T* const to = params.to.at<T>(row);
    std::transform(to, to + params.width, params.from.at<T>(i), to, [](T a, T b) {
      return static_cast<T>(static_cast<double>(a) + static_cast<double>(b));
    });
  }
}

}  // namespace

void run(const TargetRowsParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    for (int index = 0; index <= params.sequences; ++index) {
      if (const BadValue found = params.visit_offset(index)) reject_targets(found);
    }
    for (std::int64_t i = 0; i < params.targets; ++i) params.rows[i] = params.row_of(i);
  });
}

void run(const MoveRowsParams& params, Call& call) {
  call.enqueue_threaded([params](ThreadPool& threads) {
    parallel_for(threads, params.count, params.width, [&](Range64 some) {
      with_host_type(params.dtype, [&]<class T>() {
        for (std::int64_t i = some.begin; i < some.end; ++i) move_row<T>(params, i);
      });
    });
  });
}

}  // namespace hyperfuse::hstu::reference
