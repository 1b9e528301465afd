#include "core/parts.hpp"
#include "hstu/backends.hpp"
#include "hstu/cpu/tasks.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

// So few queries cannot be shared out, so their sums are taken in slices of keys, which can.
constexpr int kFewQueries = 32;
constexpr int kMaxSlices = 32;

int keys_per_slice(const Sequence& sequence) {
  if (queries_of(sequence).size() > kFewQueries) return round_up(sequence.length, kKeyTile);
  return round_up(ceil_div(sequence.length, kMaxSlices), 4 * kKeyTile);
}

struct alignas(64) Sums {
  float total[room_for(kMaxPieceQueries, kMaxHeadSize)];
  float slice[room_for(kFewQueries, kMaxHeadSize)];
};

class Forward {
 public:
  explicit Forward(const Job& job)
      : job_(job), problem_(job.problem), out_(job, problem_.out, problem_.v_size, false) {
    const std::vector<Sequence> sequences = sequences_of(problem_.batch);
    out_.zero_rows_outside(sequences);
    const int step = queries_per_piece(job, sequences);
    const bool splits = std::ssize(sequences) * problem_.heads < 2 * job.machine.threads.size();
    for (const Sequence& sequence : sequences) add_pieces(sequence, step, splits);
    sort_longest_first(problem_, pieces_);
  }

  void run() const {
    const int heads = problem_.heads;
    const Parts<float> parts(part_count_, heads, room_for(kFewQueries, problem_.v_size));
    for_each_task(job_.machine.threads, std::ssize(pieces_) * heads, [&](std::int64_t task) {
      const Piece& piece = pieces_[task / heads];
      const auto head = static_cast<int>(task % heads);
      if (piece.first_part >= 0) {
        sum_slice(piece, head, piece.keys.begin, parts.at(piece.first_part, head));
        return;
      }
      auto& sums = thread_memory<Sums>();
      finish(piece, head, sum_slice(piece, head, 0, sums.total),
             [&](int first_key) { return sum_slice(piece, head, first_key, sums.slice); });
    });
    for_each_task(job_.machine.threads, std::ssize(split_) * heads, [&](std::int64_t task) {
      const Piece& piece = split_[task / heads];
      const auto head = static_cast<int>(task % heads);
      const auto slice_at = [&](int first_key) {
        const std::int64_t slice = piece.first_part + first_key / keys_per_slice(piece.sequence);
        return Tile{parts.at(slice, head), simd::pitch_for(problem_.v_size)};
      };
      finish(piece, head, slice_at(0), slice_at);
    });
  }

 private:
  void add_pieces(const Sequence& sequence, int step, bool splits) {
    const Range queries = queries_of(sequence);
    const Range keys{0, sequence.length};
    const int slice = keys_per_slice(sequence);
    if (splits && slice < keys.end && queries.size() > 0) {
      split_.push_back({sequence, queries, keys, {.out = true}, part_count_});
      for (int first = 0; first < keys.end; first += slice) {
        pieces_.push_back(
            {sequence, queries, keys.within({first, first + slice}), {.out = true}, part_count_++});
      }
      return;
    }
    for (int first = queries.begin; first < queries.end; first += step) {
      pieces_.push_back({sequence, queries.within({first, first + step}), keys, {.out = true}});
    }
  }

  Tile sum_slice(const Piece& piece, int head, int first_key, float* room) const {
    const Range queries = piece.queries;
    const Tile sums = zeros_in(room, queries.size(), problem_.v_size);
    HeadTiles tiles(job_, piece.sequence, head, piece.wanted);
    const int end = first_key + keys_per_slice(piece.sequence);
    for (int key = tiles.tile_from(first_key, queries); key < end;
         key = tiles.tile_from(key + kKeyTile, queries)) {
      tiles.sweep(key, queries,
                  [&](Range block) { tiles.add_out(sums.from_row(block.begin - queries.begin)); });
    }
    return sums;
  }

  // `total` has the first slice's sums, and slice_at(first key) gives another's.
  void finish(const Piece& piece, int head, Tile total, auto slice_at) const {
    const int slice = keys_per_slice(piece.sequence);
    for (int first = slice; first < piece.sequence.length; first += slice) {
      job_.machine.add(slice_at(first), total, piece.queries.size(), problem_.v_size);
    }
    out_.store(total, piece.sequence, head, piece.queries);
  }

  const Job& job_;
  const Attention& problem_;
  Result out_;
  std::vector<Piece> pieces_;
  std::vector<Piece> split_;  // The wholes of those that are slices.
  std::int64_t part_count_ = 0;
};

}  // namespace

void forward(const Attention& problem, Call& call) {
  simd::enqueue(call, [problem](const Machine& machine) { Forward(Job(machine, problem)).run(); });
}

}  // namespace hyperfuse::hstu::cpu
