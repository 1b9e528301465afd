// One head of one sequence, on one thread. It holds a tile of keys, laid out for the products, and
// blocks of queries meet that one after another. No matrix of all the pairs is ever made.
//
// Tiles start at multiples of their size, and blocks at multiples of theirs after the first query.
// So every sum has the same terms in the same order, however the work is shared out.
#pragma once

#include "hstu/cpu/relative_bias.hpp"

namespace hyperfuse::hstu::cpu {

using simd::Machine;
using simd::Tile;

struct Job {
  Job(const Machine& on, const Attention& what)
      : machine(on),
        problem(what),
        multiplier(on.multiplier_for(what.dtype)),
        times(what.relative) {}

  const Machine& machine;
  const Attention& problem;
  const simd::Multiplier& multiplier;
  TimeTable times;
};

// The results that the tiles are to serve. With none, they give only the scores' gradients.
struct Wanted {
  bool out = false, grad_q = false, grad_kv = false;
};

class HeadTiles {
 public:
  HeadTiles(const Job& job, const Sequence& sequence, int head, Wanted wanted);
  HeadTiles(const HeadTiles&) = delete;
  HeadTiles& operator=(const HeadTiles&) = delete;
  ~HeadTiles() { job_.multiplier.end(); }

  // Calls body(block) for each block of `queries` that sees some of the tile from `first_key` on,
  // once the pairs are activated. `queries` start with a block.
  template <class Body>
  void sweep(int first_key, Range queries, Body body) {
    keys_ = {first_key, smaller(first_key + kKeyTile, sequence_.length)};
    has_keys_ = false;
    const int rows = job_.multiplier.block_rows;
    const Spans seers = visibility_.queries_that_see(keys_).within(queries);
    for (int first = seers.next(queries.begin); first != kNowhere;
         first = seers.next(first + rows)) {
      first -= (first - queries.begin) % rows;
      const Range block{first, smaller(first + rows, queries.end)};
      if (meet(block)) body(block);
    }
  }

  // The first tile from `key` on that the queries may see, or kNowhere.
  int tile_from(int key, Range queries) const {
    const int seen = visibility_.keys_seen_by(queries).next(key);
    return seen == kNowhere ? kNowhere : seen / kKeyTile * kKeyTile;
  }

  // For a block, in this order. The sums have a row for each of its queries.
  void add_out(Tile sums);
  void add_grad_scores(Tile sums) const;
  void add_relative_gradients(RelativeSums& sums) const;
  void add_grad_q(Tile sums);
  // These have a row for each of a head's columns, and a column for each key.
  void add_grad_kv(Tile grad_k, Tile grad_v) const;

 private:
  struct Staged;

  bool meet(Range queries);
  void load_keys();
  void multiply(const HeadRows& rows, int width, float* left, float* columns, float* pairs) const;
  std::array<simd::Block, 2> upcoming_keys();
  const float* load_terms() const;
  const simd::ColumnBits* find_seen() const;
  simd::Block block_of(const HeadRows& rows, int shift, Range positions, int width) const;
  simd::Block block_of(const PairValues& values) const;
  void add_by_keys(float* pairs, int width, Tile sums);

  const Job& job_;
  const Machine& machine_;
  const Attention& problem_;
  const Sequence& sequence_;
  int head_;
  Wanted wanted_;
  Visibility visibility_;
  Staged& staged_;
  Range keys_, queries_;
  bool has_keys_ = false;
  int fetched_keys_ = 0;
  int columns_ = 0;  // Past these the block sees nothing.
};

}  // namespace hyperfuse::hstu::cpu
