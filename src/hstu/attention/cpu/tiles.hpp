// The CPU mainloop: a group of heads of one sequence on one thread. It packs a tile of keys, and
// iterates over the blocks of queries that see it. The full score matrix is never stored.
//
// Key tiles start at multiples of their size, and query blocks at multiples of theirs after the
// first query. So every sum has the same order, however the work is partitioned.
#pragma once

#include "hstu/attention/cpu/relative_bias.hpp"

namespace hyperfuse::hstu::cpu {

using simd::Machine;
using simd::Tile;

struct Job {
  Job(const Machine& on, const AttentionParams& what);

  int groups() const { return ceil_div(problem.heads, group_heads); }
  Range heads_of(std::int64_t group) const {
    const auto first = static_cast<int>(group) * group_heads;
    return {first, smaller(first + group_heads, problem.heads)};
  }

  // In a buffer, a group's heads lie side by side, each padded. `size` is a head's.
  int offset_of(int head, int size) const {
    return head % group_heads * round_up(size, simd::kPadding);
  }
  int group_width(int size) const { return offset_of(group_heads - 1, size) + size; }

  const Machine& machine;
  const AttentionParams& problem;
  const simd::Gemm& gemm;
  TimeTable times;
  int group_heads;  // They share each tile of the relative bias, and its gradient.
};

// Which results to compute. With none, only dS is computed.
struct Wanted {
  bool out = false, grad_q = false, grad_kv = false;
};

class HeadTiles {
 public:
  HeadTiles(const Job& job, const Sequence& sequence, Range heads, Wanted wanted);
  HeadTiles(const HeadTiles&) = delete;
  HeadTiles& operator=(const HeadTiles&) = delete;
  ~HeadTiles() { job_.gemm.end(); }

  void set_heads(Range heads) { heads_ = heads; }

  // For the key tile at `first_key`: computes P and dS of each head, for each block of `queries`
  // that sees it, then calls body(block, head). `queries` must start on a block boundary.
  template <class Body>
  void for_each_block(int first_key, Range queries, Body body) {
    keys_ = {first_key, smaller(first_key + kKeyTile, sequence_.length)};
    has_keys_ = false;
    const int rows = job_.gemm.block_rows;
    const RangeSet queries_seeing = visibility_.queries_that_see(keys_).within(queries);
    for (int first = queries_seeing.next(queries.begin); first != kNoPosition;
         first = queries_seeing.next(first + rows)) {
      first -= (first - queries.begin) % rows;
      const Range block{first, smaller(first + rows, queries.end)};
      if (!begin_block(block)) continue;
      for (head_ = heads_.begin; head_ < heads_.end; ++head_) {
        compute_scores();
        body(block, head_);
      }
    }
  }

  // The first tile from `key` on that the queries may see, or kNoPosition.
  int tile_from(int key, Range queries) const;

  // Call these from `body`, in this order. `sums` is the head's, with a row for each query of the
  // block.
  void add_out(Tile sums);
  void add_grad_scores(Tile sums) const;
  void add_relative_gradients(RelativeSums& sums) const;
  void add_grad_q(Tile sums);
  // The accumulators are transposed: [head size, keys].
  void add_grad_kv(Tile grad_k, Tile grad_v) const;

 private:
  struct Buffers;

  bool begin_block(Range queries);
  void compute_scores();
  void load_keys();
  void multiply(const HeadRows& rows, int width, float* left, float* columns, float* pairs) const;
  Tile columns_of(float* buffer, int size) const;
  Tile key_rows(int size) const;
  std::array<simd::Block, 2> upcoming_keys();
  void load_bias(Tile target) const;
  const float* load_terms() const;
  int next_in_ranges(Range queries, int key) const;
  std::uint64_t visible_keys(int query, int first_key) const;
  const simd::ColumnBits* compute_mask() const;
  simd::Block block_of(const HeadRows& rows, int shift, Range positions, int head, int width) const;
  simd::Block keys_of(const HeadRows& rows, const Pages& pages, int width) const;
  simd::Block block_of(const DenseMatrices& values) const;
  void add_by_keys(float* pairs, int width, Tile sums);

  const Job& job_;
  const Machine& machine_;
  const AttentionParams& problem_;
  const Sequence& sequence_;
  Range heads_;
  int head_ = 0;
  Wanted wanted_;
  Visibility visibility_;
  Buffers& buffers_;
  Range keys_, queries_;
  bool has_keys_ = false;
  int fetched_keys_ = 0;
  int columns_ = 0;  // The block sees no key of the tile from this column on.
  const simd::ColumnBits* seen_ = nullptr;
};

}  // namespace hyperfuse::hstu::cpu
