// The encoder's threads. The terms are put in order by a counting sort.
#include <algorithm>
#include <numeric>
#include <vector>

#include "core/dtype.hpp"
#include "hstu/encode_positions/simd.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

constexpr int kChunk = TableGradientsParams::kChunk;

struct SortedTerms {
  std::vector<int> rows;
  std::vector<std::int64_t> starts;  // Of each key's terms, and then of those that add to none.

  SortedTerms(const TableGradientsParams& params, ThreadPool& threads)
      : rows(params.terms()), starts(params.keys() + 3) {
    const Positions& positions = params.rows.positions;
    std::vector<TableRows> found(positions.rows);
    parallel_for(threads, positions.rows, kChunk, [&](Range64 some) {
      BadValue checked;
      for (std::int64_t row = some.begin; row < some.end; ++row)
        found[row] = positions.of_row(row, checked);
    });
    const auto for_each_term = [&](const auto& body) {
      for (int row = 0; row < positions.rows; ++row) {
        for (int table = 0; table < params.tables(); ++table)
          body(row, params.key_of(found[row], table));
      }
    };
    // Placing a key's terms moves its entry from their start to the next key's.
    for_each_term([&](int /*row*/, int key) { ++starts[key + 2]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for_each_term([&](int row, int key) { rows[starts[key + 1]++] = row; });
  }
};

void sum_tables(const TableGradientsParams& params, const simd::Machine& machine) {
  const SortedTerms terms(params, machine.threads);
  const std::vector<std::int64_t>& starts = terms.starts;
  const int width = params.rows.width;
  const std::int64_t pitch = round_up(width, simd::kPadding);
  const std::int64_t count = starts[params.keys()];
  std::vector<float> slots(params.slots() * pitch);
  parallel_for(machine.threads, ceil_div(count, kChunk), kChunk * pitch, [&](Range64 chunks) {
    for (std::int64_t first = chunks.begin * kChunk;
         first < std::min(chunks.end * kChunk, count);) {
      const auto next = std::ranges::upper_bound(starts, first);
      const std::int64_t chunk = first / kChunk;
      const std::int64_t end = std::min(*next, (chunk + 1) * kChunk);
      simd::encoder_kernels(machine.backend)
          .add_rows(params.rows, std::span(terms.rows).subspan(first, end - first),
                    &slots[(chunk + (next - starts.begin() - 1)) * pitch]);
      first = end;
    }
  });
  parallel_for(machine.threads, params.keys(), 2 * pitch, [&](Range64 keys) {
    std::vector<double> sums;
    for (auto key = static_cast<int>(keys.begin); key < keys.end; ++key) {
      sums.assign(width, 0);
      for (std::int64_t first = starts[key]; first < starts[key + 1];
           first = round_up(first + 1, kChunk)) {
        const std::span slot(&slots[(first / kChunk + key) * pitch], width);
        std::ranges::transform(sums, slot, sums.begin(), std::plus{});
      }
      with_host_type(params.rows.table_dtype, [&]<class T>() {
        round_into(params.gradient_of<T>(key), params.rows.table_dtype, sums.data(), width);
      });
    }
  });
}

}  // namespace

void run(const EncodeParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    parallel_for(
        machine.threads, params.positions.rows, std::int64_t{4} * params.width,
        [&](Range64 rows) { simd::encoder_kernels(machine.backend).encode(params, rows); });
  });
}

void run(const TableGradientsParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) { sum_tables(params, machine); });
}

}  // namespace hyperfuse::hstu::cpu
