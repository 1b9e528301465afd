#include "hstu/cache_rows/params.hpp"

namespace hyperfuse::hstu::reference {

void run(const CacheRowsParams& problem, Call& call) {
  call.enqueue([problem](void* /*stream*/) {
    std::int64_t row = 0;
    for (int index = 0; index < problem.sequences; ++index) {
      const CacheSlot slot = problem.slot(index);
      for (; row < slot.begin; ++row) problem.write_row(row, problem.spare_row());
      for (; row < slot.end; ++row) problem.write_row(row, problem.cache_row(index, slot, row));
      problem.write_lengths(index, slot, true, false);
    }
    for (; row < problem.rows; ++row) problem.write_row(row, problem.spare_row());
  });
}

}  // namespace hyperfuse::hstu::reference
