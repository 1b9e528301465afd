#include "hstu/attention/cpu/tasks.hpp"

#include <algorithm>

#include "core/dtype.hpp"

namespace hyperfuse::hstu::cpu {

std::vector<Sequence> sequences_of(const Batch& batch) {
  std::vector<Sequence> sequences;
  for (int index = 0; index < batch.sequences; ++index) {
    Sequence sequence{};
    batch.read(index, sequence);
    if (sequence.length > 0) sequences.push_back(sequence);
  }
  return sequences;
}

double cost_of(const AttentionParams& problem, const WorkTile& work) {
  if (work.queries.size() == 0) return 0;
  const Visibility visibility = problem.visibility(work.sequence);
  constexpr int kSamples = 4;
  double pairs = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    const int query =
        work.queries.begin + static_cast<int>((sample + 0.5) / kSamples * work.queries.size());
    const Range seen = visibility.keys_seen_by({query, query + 1}).parts[0].within(work.keys);
    pairs += static_cast<double>(larger(seen.size(), 1)) * work.queries.size() / kSamples;
  }
  return pairs;
}

void sort_longest_first(const AttentionParams& problem, std::vector<WorkTile>& work_tiles) {
  for (WorkTile& work : work_tiles) work.cost = cost_of(problem, work);
  std::ranges::stable_sort(work_tiles, std::greater(), &WorkTile::cost);
}

int queries_per_work_tile(const Job& job, const std::vector<Sequence>& sequences) {
  std::int64_t queries = 0;
  for (const Sequence& sequence : sequences) queries += queries_of(sequence).size();
  const int rows = job.gemm.block_rows;
  const std::int64_t blocks_per_thread = queries * job.groups() / rows / job.machine.threads.size();
  return rows * static_cast<int>(std::clamp<std::int64_t>(blocks_per_thread / 4, 1,
                                                          kMaxWorkTileQueries / kMaxBlockRows));
}

std::byte* Result::at(std::int64_t row, int head) const {
  const std::int64_t offset = row * values_.stride + std::int64_t{head} * width_;
  return values_.first.as<std::byte>() + offset * size_of(job_.problem.dtype);
}

void Result::zero_rows(Range64 rows) const {
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    std::fill(at(row, 0), at(row, by_keys_ ? job_.problem.kv_heads : job_.problem.heads),
              std::byte{});
  }
}

void Result::zero_rows_outside(const std::vector<Sequence>& sequences) const {
  std::int64_t row = 0;
  for (const Sequence& sequence : sequences) {
    const int shift = by_keys_ ? sequence.k_row_offset : sequence.q_row_offset;
    zero_rows({row, shift + (by_keys_ ? 0 : sequence.first_query)});
    row = shift + sequence.length;
  }
  const Batch& batch = job_.problem.batch;
  zero_rows({row, by_keys_ ? batch.key_rows : batch.query_rows});
}

void Result::store(Tile sums, const Sequence& sequence, Range heads, Range positions,
                   float factor) const {
  const int shift = by_keys_ ? sequence.k_row_offset : sequence.q_row_offset;
  for (int head = heads.begin; head < heads.end; ++head) {
    job_.machine.narrow(sums.from_column(job_.offset_of(head, width_)), positions.size(), width_,
                        factor, at(shift + positions.begin, head), job_.problem.dtype,
                        values_.stride);
  }
}

Tile zeros_in(float* buffer, int rows, int width) {
  std::fill_n(buffer, padded_size(rows, width), 0.0F);
  return {buffer, simd::pitch_for(width)};
}

}  // namespace hyperfuse::hstu::cpu
