#include "hstu/attention/cpu/tiles.hpp"

#include <algorithm>
#include <bit>

#include "core/dtype.hpp"
#include "hstu/attention/paged/cpu.hpp"

namespace hyperfuse::hstu::cpu {
namespace {

using simd::pitch_for;

constexpr int kKeyPitch = pitch_for(kKeyTile);
constexpr int kMaxPitch = pitch_for(kMaxHeadSize);

Tile by_keys(float* data) { return {data, kKeyPitch}; }

// A mask of the bits in `range`, clipped to 0 to 63.
std::uint64_t bits_of(Range range) {
  const auto below = [](int bit) { return bit >= 64 ? ~0ULL : (1ULL << larger(bit, 0)) - 1; };
  return below(range.end) & ~below(range.begin);
}

void multiply_by(float factor, Tile tile, int rows, int columns) {
  for (int row = 0; factor != 1 && row < rows; ++row) {
    std::for_each(tile[row], tile[row] + columns, [factor](float& value) { value *= factor; });
  }
}

// As many as fit the buffers of one large head, while every thread still gets several tasks.
int heads_per_group(const AttentionParams& problem, int threads) {
  if (!problem.relative || problem.bias) return 1;
  if (problem.is_backward && problem.kv_heads < problem.heads) return 1;
  const int fitting =
      kMaxHeadSize / round_up(larger(problem.qk_size, problem.v_size), simd::kPadding);
  const int least_groups = ceil_div(4 * threads, larger(problem.batch.sequences, 1));
  return ceil_div(problem.heads, larger(ceil_div(problem.heads, fitting), least_groups));
}

}  // namespace

Job::Job(const Machine& on, const AttentionParams& what)
    : machine(on),
      problem(what),
      gemm(on.gemm_for(what.dtype)),
      times(what.relative),
      group_heads(heads_per_group(what, on.threads.size())) {}

struct alignas(64) HeadTiles::Buffers {
  // [width, keys]
  float k_columns[kMaxHeadSize * kKeyPitch];
  float v_columns[kMaxHeadSize * kKeyPitch];
  // [keys, width]: v for the forward, k for the backward.
  float key_rows[kKeyTile * kMaxPitch];
  float from_pages[kKeyTile * kMaxPitch];
  // [queries, width]
  float q[kMaxBlockRows * kMaxPitch];
  float grad_out[kMaxBlockRows * kMaxPitch];
  // [queries, keys]. `activate` turns `scores` into P and `dp` into dS.
  float scores[kMaxBlockRows * kKeyPitch];
  float dp[kMaxBlockRows * kKeyPitch];
  float terms[kMaxBlockRows * kKeyPitch];
  float grad_terms[kMaxBlockRows * kKeyPitch];
  float dense[kMaxBlockRows * kKeyPitch];
  simd::ColumnBits seen[kMaxBlockRows];
  float scales[kMaxBlockRows];
  RelativeTile relative;
};

HeadTiles::HeadTiles(const Job& job, const Sequence& sequence, Range heads, Wanted wanted)
    : job_(job),
      machine_(job.machine),
      problem_(job.problem),
      sequence_(sequence),
      heads_(heads),
      wanted_(wanted),
      visibility_(job.problem.visibility(sequence)),
      buffers_(thread_memory<Buffers>()) {
  job.gemm.begin();
}

simd::Block HeadTiles::block_of(const HeadRows& rows, int shift, Range positions, int head,
                                int width) const {
  const std::int64_t first = (shift + positions.begin) * rows.row_stride + head * rows.head_stride;
  return {.data = static_cast<const std::byte*>(rows.data) + first * size_of(problem_.dtype),
          .dtype = problem_.dtype,
          .rows = positions.size(),
          .columns = width,
          .row_stride = rows.row_stride};
}

simd::Block HeadTiles::block_of(const DenseMatrices& values) const {
  const std::int64_t first = values.offset(sequence_.index, head_, queries_.begin, keys_.begin);
  return {.data = static_cast<const std::byte*>(values.data) + first * size_of(values.dtype),
          .dtype = values.dtype,
          .rows = queries_.size(),
          .columns = smaller(columns_, keys_.size()),
          .row_stride = values.query_stride,
          .column_stride = values.key_stride};
}

// The current keys' rows. Those from pages last until the next call.
simd::Block HeadTiles::keys_of(const HeadRows& rows, const Pages& pages, int width) const {
  const int kv_head = problem_.kv_head_of(head_);
  const int cached = std::clamp(problem_.batch.cached(sequence_), keys_.begin, keys_.end);
  const auto rest = [&] {
    return block_of(rows, sequence_.k_row_offset, {cached, keys_.end}, kv_head, width);
  };
  if (cached == keys_.begin) return rest();
  const Tile tile{buffers_.from_pages, pitch_for(width)};
  load_from_pages(machine_, problem_, pages, sequence_, kv_head, {keys_.begin, cached}, width,
                  tile);
  if (cached < keys_.end) machine_.widen(rest(), tile.from_row(cached - keys_.begin));
  return tile.block(keys_.size(), width);
}

Tile HeadTiles::columns_of(float* buffer, int size) const {
  return by_keys(buffer).from_row(job_.offset_of(head_, size));
}

Tile HeadTiles::key_rows(int size) const {
  return {buffers_.key_rows + job_.offset_of(head_, size), pitch_for(job_.group_width(size))};
}

void HeadTiles::load_keys() {
  const auto load = [&](const simd::Block& block, Tile tile) {
    machine_.widen(block, tile);
    job_.gemm.prepare(tile, block.rows, block.columns);
  };
  for (head_ = heads_.begin; head_ < heads_.end; ++head_) {
    const simd::Block k = keys_of(problem_.k, problem_.pages.k, problem_.qk_size);
    load(k.transposed(), columns_of(buffers_.k_columns, k.columns));
    if (wanted_.grad_q) load(k, key_rows(k.columns));
    const simd::Block v = keys_of(problem_.v, problem_.pages.v, problem_.v_size);
    if (wanted_.out) {
      load(v, key_rows(v.columns));
    } else {
      load(v.transposed(), columns_of(buffers_.v_columns, v.columns));
    }
  }
  buffers_.relative.set_keys(problem_, sequence_, keys_);
  has_keys_ = true;
  fetched_keys_ = keys_.end;
}

// Does what the heads share. Returns false if the block sees none of the keys.
bool HeadTiles::begin_block(Range queries) {
  int end = 0;
  for (const Range part : visibility_.keys_seen_by(queries).within(keys_).parts) {
    if (part.size() > 0) end = larger(end, part.end);
  }
  if (end == 0 || next_in_ranges(queries, keys_.begin) >= end) return false;
  if (!has_keys_) load_keys();
  queries_ = queries;
  // The relative bias's gradients take whole padded rows.
  columns_ = round_up(end - keys_.begin, problem_.relative ? simd::kPadding : job_.gemm.granule);
  for (int row = 0; row < queries.size(); ++row) {
    buffers_.scales[row] = problem_.scale.at<float>(sequence_.q_row_offset + queries.begin + row);
  }
  seen_ = compute_mask();
  return true;
}

void HeadTiles::compute_scores() {
  multiply(problem_.q, problem_.qk_size, buffers_.q, buffers_.k_columns, buffers_.scores);
  if (!wanted_.out) {
    multiply(problem_.grad_out, problem_.v_size, buffers_.grad_out, buffers_.v_columns,
             buffers_.dp);
  }
  const float* terms = load_terms();
  if (problem_.mask) machine_.load(block_of(problem_.mask), by_keys(buffers_.dense));
  simd::activate(machine_.backend, {.scores = by_keys(buffers_.scores),
                                    .rows = queries_.size(),
                                    .columns = columns_,
                                    .alpha = problem_.alpha.as<float>(),
                                    .scales = buffers_.scales,
                                    .dp = wanted_.out ? nullptr : buffers_.dp,
                                    .terms = terms,
                                    .mask = problem_.mask ? buffers_.dense : nullptr,
                                    .seen = seen_});
}

// pairs = rows K^T for the current query block. `left` is the buffer for the widened rows.
void HeadTiles::multiply(const HeadRows& rows, int width, float* left, float* columns,
                         float* pairs) const {
  const Tile tile{left, pitch_for(width)};
  machine_.widen(block_of(rows, sequence_.q_row_offset, queries_, head_, width), tile);
  const Range later{queries_.end, smaller(queries_.end + queries_.size(), sequence_.length)};
  const simd::Block next = block_of(rows, sequence_.q_row_offset, later, head_, width);
  job_.gemm.multiply({tile.block(queries_.size(), width),
                      columns_of(columns, width),
                      by_keys(pairs),
                      columns_,
                      false,
                      {&next, 1}});
}

// The next few rows of the following key tile, to prefetch.
std::array<simd::Block, 2> HeadTiles::upcoming_keys() {
  const Range keys{fetched_keys_, smaller(fetched_keys_ + kKeyTile / 4,
                                          smaller(keys_.end + kKeyTile, sequence_.length))};
  if (head_ == heads_.end - 1) fetched_keys_ = keys.end;
  if (problem_.batch.page_table) return {};
  const int kv_head = problem_.kv_head_of(head_);
  return {block_of(problem_.k, sequence_.k_row_offset, keys, kv_head, problem_.qk_size),
          block_of(problem_.v, sequence_.k_row_offset, keys, kv_head, problem_.v_size)};
}

void HeadTiles::load_bias(Tile target) const {
  machine_.load(block_of(problem_.bias), target);
  multiply_by(problem_.bias_scale.as<float>(), target, queries_.size(), columns_);
}

const float* HeadTiles::load_terms() const {
  const Tile terms = by_keys(buffers_.terms);
  if (!problem_.relative) {
    if (problem_.bias) load_bias(terms);
    return problem_.bias ? terms.data : nullptr;
  }
  if (head_ > heads_.begin) return terms.data;
  buffers_.relative.write_terms(machine_, problem_.relative, job_.times, sequence_, queries_,
                                columns_, terms);
  if (problem_.bias) {
    load_bias(by_keys(buffers_.dense));
    machine_.add(by_keys(buffers_.dense), terms, queries_.size(), columns_);
  }
  return terms.data;
}

// Returns a bit for each of the 64 keys from `first_key` on.
std::uint64_t HeadTiles::visible_keys(int query, int first_key) const {
  const auto bits = [&](Range keys) {
    return bits_of({keys.begin - first_key, keys.end - first_key});
  };
  std::uint64_t word = 0;
  for (const Range part : visibility_.keys_seen_by({query, query + 1}).parts) word |= bits(part);
  if (const KeyRanges& ranges = problem_.key_ranges) {
    std::uint64_t allowed = 0;
    for (int i = 0; i < ranges.count; ++i)
      allowed |= bits(ranges.at(sequence_.q_row_offset + query, i));
    word &= allowed;
  }
  for (std::uint64_t left = visibility_.has_exact_ranges() ? 0 : word; left != 0;
       left &= left - 1) {
    const int bit = std::countr_zero(left);
    if (!visibility_.sees(query, first_key + bit)) word ^= 1ULL << bit;
  }
  return word;
}

// Returns null if every pair is visible.
const simd::ColumnBits* HeadTiles::compute_mask() const {
  if (!problem_.key_ranges &&
      visibility_.keys_seen_by_all(queries_).holds({keys_.begin, keys_.begin + columns_}))
    return nullptr;
  for (int query = queries_.begin; query < queries_.end; ++query) {
    int first = keys_.begin;
    for (std::uint64_t& word : buffers_.seen[query - queries_.begin]) {
      word = visible_keys(query, first);
      first += 64;
    }
  }
  return buffers_.seen;
}

int HeadTiles::next_in_ranges(Range queries, int key) const {
  const int shift = sequence_.q_row_offset;
  return problem_.key_ranges.next({shift + queries.begin, shift + queries.end}, key);
}

int HeadTiles::tile_from(int key, Range queries) const {
  const RangeSet visible = visibility_.keys_seen_by(queries);
  for (key = visible.next(key); key != kNoPosition; key = visible.next(key)) {
    const int tile = key / kKeyTile * kKeyTile;
    key = next_in_ranges(queries, key);
    if (key < tile + kKeyTile) return tile;
  }
  return kNoPosition;
}

void HeadTiles::add_by_keys(float* pairs, int width, Tile sums) {
  job_.gemm.multiply({by_keys(pairs).block(queries_.size(), smaller(columns_, keys_.size())),
                      key_rows(width), sums, width, true, upcoming_keys()});
}

void HeadTiles::add_out(Tile sums) { add_by_keys(buffers_.scores, problem_.v_size, sums); }
void HeadTiles::add_grad_q(Tile sums) { add_by_keys(buffers_.dp, problem_.qk_size, sums); }

void HeadTiles::add_grad_scores(Tile sums) const {
  const Tile gradients = by_keys(buffers_.dp);
  for (int row = 0; row < queries_.size(); ++row) {
    std::transform(gradients[row], gradients[row] + columns_, sums[row], sums[row], std::plus());
  }
}

void HeadTiles::add_relative_gradients(RelativeSums& sums) const {
  Tile total = by_keys(buffers_.dp);
  if (heads_.size() > 1) {
    total = by_keys(buffers_.grad_terms);
    if (head_ == heads_.begin) std::fill_n(total.data, queries_.size() * kKeyPitch, 0.0F);
    machine_.add(by_keys(buffers_.dp), total, queries_.size(), columns_);
  }
  if (head_ == heads_.end - 1) {
    buffers_.relative.add_gradients(machine_, problem_.relative, total, sums);
  }
}

void HeadTiles::add_grad_kv(Tile grad_k, Tile grad_v) const {
  const auto add = [&](Tile rows, int width, float* pairs, Tile sums) {
    job_.gemm.prepare(by_keys(pairs), queries_.size(), columns_);
    job_.gemm.multiply(
        {rows.block(queries_.size(), width).transposed(), by_keys(pairs), sums, columns_, true});
  };
  add({buffers_.q, pitch_for(problem_.qk_size)}, problem_.qk_size, buffers_.dp, grad_k);
  add({buffers_.grad_out, pitch_for(problem_.v_size)}, problem_.v_size, buffers_.scores, grad_v);
}

}  // namespace hyperfuse::hstu::cpu
