#include "core/parts.hpp"
#include "hstu/attention/cpu/tasks.hpp"
#include "hstu/attention/params.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

// With at most this many queries, a sequence is parallelised over its keys (split-KV).
constexpr int kFewQueries = 32;
constexpr int kMaxSplits = 32;

int keys_per_split(const Sequence& sequence) {
  if (queries_of(sequence).size() > kFewQueries) return round_up(sequence.length, kKeyTile);
  return round_up(ceil_div(sequence.length, kMaxSplits), 4 * kKeyTile);
}

struct alignas(64) Sums {
  float total[padded_size(kMaxWorkTileQueries, kMaxHeadSize)];
  float split[padded_size(kFewQueries, kMaxHeadSize)];
};

class Forward {
 public:
  explicit Forward(const Job& job)
      : job_(job),
        problem_(job.problem),
        width_(job.group_width(problem_.v_size)),
        out_(job, problem_.out, problem_.v_size, false) {
    const std::vector<Sequence> sequences = sequences_of(problem_.batch);
    out_.zero_rows_outside(sequences);
    const int step = queries_per_work_tile(job, sequences);
    const bool splits_kv = std::ssize(sequences) * job.groups() < 2 * job.machine.threads.size();
    for (const Sequence& sequence : sequences) add_work_tiles(sequence, step, splits_kv);
    sort_longest_first(problem_, work_tiles_);
  }

  void run() const {
    const int groups = job_.groups();
    const Parts<float> parts(part_count_, groups, padded_size(kFewQueries, width_));
    parallel_tasks(job_.machine.threads, std::ssize(work_tiles_) * groups, [&](std::int64_t task) {
      const WorkTile& work = work_tiles_[task / groups];
      const std::int64_t group = task % groups;
      if (work.first_part >= 0) {
        sum_split(work, group, work.keys.begin, parts.at(work.first_part, group));
        return;
      }
      auto& sums = thread_memory<Sums>();
      finish(work, group, sum_split(work, group, 0, sums.total),
             [&](int first_key) { return sum_split(work, group, first_key, sums.split); });
    });
    parallel_tasks(
        job_.machine.threads, std::ssize(split_sequences_) * groups, [&](std::int64_t task) {
          const WorkTile& work = split_sequences_[task / groups];
          const std::int64_t group = task % groups;
          const auto split_at = [&](int first_key) {
            const std::int64_t split = work.first_part + first_key / keys_per_split(work.sequence);
            return Tile{parts.at(split, group), simd::pitch_for(width_)};
          };
          finish(work, group, split_at(0), split_at);
        });
  }

 private:
  void add_work_tiles(const Sequence& sequence, int step, bool splits_kv) {
    const Range queries = queries_of(sequence);
    const Range keys{0, sequence.length};
    const int split = keys_per_split(sequence);
    if (splits_kv && split < keys.end && queries.size() > 0) {
      split_sequences_.push_back({sequence, queries, keys, {.out = true}, part_count_});
      for (int first = 0; first < keys.end; first += split) {
        work_tiles_.push_back(
            {sequence, queries, keys.within({first, first + split}), {.out = true}, part_count_++});
      }
      return;
    }
    for (int first = queries.begin; first < queries.end; first += step) {
      work_tiles_.push_back({sequence, queries.within({first, first + step}), keys, {.out = true}});
    }
  }

  Tile sum_split(const WorkTile& work, std::int64_t group, int first_key, float* buffer) const {
    const Range queries = work.queries;
    const Tile sums = zeros_in(buffer, queries.size(), width_);
    HeadTiles tiles(job_, work.sequence, job_.heads_of(group), work.wanted);
    const int end = first_key + keys_per_split(work.sequence);
    for (int key = tiles.tile_from(first_key, queries); key < end;
         key = tiles.tile_from(key + kKeyTile, queries)) {
      tiles.for_each_block(key, queries, [&](Range block, int head) {
        tiles.add_out(sums.from_row(block.begin - queries.begin)
                          .from_column(job_.offset_of(head, problem_.v_size)));
      });
    }
    return sums;
  }

  // Adds the other splits to `total`, which holds the first, and stores the result.
  void finish(const WorkTile& work, std::int64_t group, Tile total, auto split_at) const {
    const int split = keys_per_split(work.sequence);
    for (int first = split; first < work.sequence.length; first += split) {
      job_.machine.add(split_at(first), total, work.queries.size(), width_);
    }
    out_.store(total, work.sequence, job_.heads_of(group), work.queries);
  }

  const Job& job_;
  const AttentionParams& problem_;
  int width_;  // Of the sums.
  Result out_;
  std::vector<WorkTile> work_tiles_;
  std::vector<WorkTile> split_sequences_;  // The sequences whose splits are separate tasks.
  std::int64_t part_count_ = 0;
};

}  // namespace

void forward(const AttentionParams& problem, Call& call) {
  simd::enqueue(call, [problem](const Machine& machine) { Forward(Job(machine, problem)).run(); });
}

}  // namespace hyperfuse::hstu::cpu
