#include "hstu/cpu/tiles.hpp"

#include <algorithm>

#include "core/dtype.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

using simd::pitch_for;

constexpr int kKeyPitch = pitch_for(kKeyTile);
constexpr int kMaxPitch = pitch_for(kMaxHeadSize);

Tile by_keys(float* data) { return {data, kKeyPitch}; }

// The bits from `range.begin` up to `range.end`, as far as they exist.
std::uint64_t bits_of(Range range) {
  const auto below = [](int bit) { return bit >= 64 ? ~0ULL : (1ULL << larger(bit, 0)) - 1; };
  return below(range.end) & ~below(range.begin);
}

}  // namespace

struct alignas(64) HeadTiles::Staged {
  // [width, keys]
  float k_columns[kMaxHeadSize * kKeyPitch];
  float v_columns[kMaxHeadSize * kKeyPitch];
  // [keys, width]: v for the forward, k for the backward.
  float key_rows[kKeyTile * kMaxPitch];
  // [queries, width]
  float q[kMaxBlockRows * kMaxPitch];
  float grad_out[kMaxBlockRows * kMaxPitch];
  // [queries, keys]. The first two become the weights and the scores' gradients.
  float scores[kMaxBlockRows * kKeyPitch];
  float upstream[kMaxBlockRows * kKeyPitch];
  float terms[kMaxBlockRows * kKeyPitch];
  float dense[kMaxBlockRows * kKeyPitch];
  simd::ColumnBits seen[kMaxBlockRows];
  float scales[kMaxBlockRows];
  RelativeTile relative;
};

HeadTiles::HeadTiles(const Job& job, const Sequence& sequence, int head, Wanted wanted)
    : job_(job),
      machine_(job.machine),
      problem_(job.problem),
      sequence_(sequence),
      head_(head),
      wanted_(wanted),
      visibility_(job.problem.visibility(sequence)),
      staged_(thread_memory<Staged>()) {
  job.multiplier.begin();
}

simd::Block HeadTiles::block_of(const HeadRows& rows, int shift, Range positions, int width) const {
  const std::int64_t first = (shift + positions.begin) * rows.row_stride + head_ * rows.head_stride;
  return {.data = static_cast<const std::byte*>(rows.data) + first * size_of(problem_.dtype),
          .dtype = problem_.dtype,
          .rows = positions.size(),
          .columns = width,
          .row_stride = rows.row_stride};
}

simd::Block HeadTiles::block_of(const PairValues& values) const {
  const std::int64_t first = values.offset(sequence_.index, head_, queries_.begin, keys_.begin);
  return {.data = static_cast<const std::byte*>(values.data) + first * size_of(values.dtype),
          .dtype = values.dtype,
          .rows = queries_.size(),
          .columns = smaller(columns_, keys_.size()),
          .row_stride = values.query_stride,
          .column_stride = values.key_stride};
}

void HeadTiles::load_keys() {
  const auto load = [&](const simd::Block& block, Tile tile) {
    machine_.widen(block, tile);
    job_.multiplier.prepare(tile, block.rows, block.columns);
  };
  const simd::Block k = block_of(problem_.k, sequence_.key_shift, keys_, problem_.qk_size);
  const simd::Block v = block_of(problem_.v, sequence_.key_shift, keys_, problem_.v_size);
  load(k.transposed(), by_keys(staged_.k_columns));
  if (wanted_.out) {
    load(v, {staged_.key_rows, pitch_for(v.columns)});
  } else {
    load(v.transposed(), by_keys(staged_.v_columns));
  }
  if (wanted_.grad_q) load(k, {staged_.key_rows, pitch_for(k.columns)});
  staged_.relative.set_keys(problem_.relative, sequence_, keys_);
  has_keys_ = true;
  fetched_keys_ = keys_.end;
}

bool HeadTiles::meet(Range queries) {
  int end = 0;
  for (const Range part : visibility_.keys_seen_by(queries).within(keys_).parts) {
    if (part.size() > 0) end = larger(end, part.end);
  }
  if (end == 0) return false;
  if (!has_keys_) load_keys();
  queries_ = queries;
  // The relative bias's gradients take whole padded rows.
  columns_ =
      round_up(end - keys_.begin, problem_.relative ? simd::kPadding : job_.multiplier.granule);

  multiply(problem_.q, problem_.qk_size, staged_.q, staged_.k_columns, staged_.scores);
  if (!wanted_.out) {
    multiply(problem_.grad_out, problem_.v_size, staged_.grad_out, staged_.v_columns,
             staged_.upstream);
  }
  for (int row = 0; row < queries.size(); ++row) {
    staged_.scales[row] = problem_.scale.at<float>(sequence_.query_shift + queries.begin + row);
  }
  const float* terms = load_terms();
  if (problem_.mask) machine_.load(block_of(problem_.mask), by_keys(staged_.dense));
  machine_.activate({.scores = by_keys(staged_.scores),
                     .rows = queries.size(),
                     .columns = columns_,
                     .alpha = problem_.alpha.as<float>(),
                     .scales = staged_.scales,
                     .upstream = wanted_.out ? nullptr : staged_.upstream,
                     .terms = terms,
                     .mask = problem_.mask ? staged_.dense : nullptr,
                     .seen = find_seen()});
  return true;
}

// pairs = the block's `rows`, staged in `left`, times the keys' columns.
void HeadTiles::multiply(const HeadRows& rows, int width, float* left, float* columns,
                         float* pairs) const {
  const Tile tile{left, pitch_for(width)};
  machine_.widen(block_of(rows, sequence_.query_shift, queries_, width), tile);
  const Range later{queries_.end, smaller(queries_.end + queries_.size(), sequence_.length)};
  const simd::Block next = block_of(rows, sequence_.query_shift, later, width);
  job_.multiplier.multiply({tile.block(queries_.size(), width),
                            by_keys(columns),
                            by_keys(pairs),
                            columns_,
                            false,
                            {&next, 1}});
}

// A few more rows of the next tile each time.
std::array<simd::Block, 2> HeadTiles::upcoming_keys() {
  const int first = fetched_keys_;
  fetched_keys_ = smaller(first + kKeyTile / 4, smaller(keys_.end + kKeyTile, sequence_.length));
  return {block_of(problem_.k, sequence_.key_shift, {first, fetched_keys_}, problem_.qk_size),
          block_of(problem_.v, sequence_.key_shift, {first, fetched_keys_}, problem_.v_size)};
}

const float* HeadTiles::load_terms() const {
  const Tile terms = by_keys(staged_.terms);
  if (!problem_.relative) {
    if (problem_.bias) machine_.load(block_of(problem_.bias), terms);
    return problem_.bias ? terms.data : nullptr;
  }
  staged_.relative.write_terms(machine_, problem_.relative, job_.times, sequence_, queries_,
                               columns_, terms);
  if (problem_.bias) {
    machine_.load(block_of(problem_.bias), by_keys(staged_.dense));
    machine_.add(by_keys(staged_.dense), terms, queries_.size(), columns_);
  }
  return terms.data;
}

// Null if all are.
const simd::ColumnBits* HeadTiles::find_seen() const {
  if (visibility_.keys_seen_by_all(queries_).holds({keys_.begin, keys_.begin + columns_}))
    return nullptr;
  for (int query = queries_.begin; query < queries_.end; ++query) {
    const Spans spans = visibility_.keys_seen_by({query, query + 1});
    int first = keys_.begin;
    for (std::uint64_t& word : staged_.seen[query - queries_.begin]) {
      word = 0;
      for (const Range part : spans.parts) word |= bits_of({part.begin - first, part.end - first});
      first += 64;
    }
  }
  return staged_.seen;
}

void HeadTiles::add_by_keys(float* pairs, int width, Tile sums) {
  job_.multiplier.multiply({by_keys(pairs).block(queries_.size(), smaller(columns_, keys_.size())),
                            {staged_.key_rows, pitch_for(width)},
                            sums,
                            width,
                            true,
                            upcoming_keys()});
}

void HeadTiles::add_out(Tile sums) { add_by_keys(staged_.scores, problem_.v_size, sums); }
void HeadTiles::add_grad_q(Tile sums) { add_by_keys(staged_.upstream, problem_.qk_size, sums); }

void HeadTiles::add_grad_scores(Tile sums) const {
  const Tile gradients = by_keys(staged_.upstream);
  for (int row = 0; row < queries_.size(); ++row) {
    std::transform(gradients[row], gradients[row] + columns_, sums[row], sums[row], std::plus());
  }
}

void HeadTiles::add_relative_gradients(RelativeSums& sums) const {
  staged_.relative.add_gradients(machine_, problem_.relative, by_keys(staged_.upstream), sums);
}

void HeadTiles::add_grad_kv(Tile grad_k, Tile grad_v) const {
  const auto add = [&](Tile rows, int width, float* pairs, Tile sums) {
    job_.multiplier.prepare(by_keys(pairs), queries_.size(), columns_);
    job_.multiplier.multiply(
        {rows.block(queries_.size(), width).transposed(), by_keys(pairs), sums, columns_, true});
  };
  add({staged_.q, pitch_for(problem_.qk_size)}, problem_.qk_size, staged_.upstream, grad_k);
  add({staged_.grad_out, pitch_for(problem_.v_size)}, problem_.v_size, staged_.scores, grad_v);
}

}  // namespace hyperfuse::hstu::cpu
