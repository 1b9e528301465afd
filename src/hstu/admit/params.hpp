// Checked calls of the operators in arguments.hpp.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/call.hpp"
#include "hstu/attention/formulas/bad_values.hpp"
#include "hstu/common/cache.hpp"

namespace hyperfuse::hstu {

struct Bytes {
  void* data;
  std::int64_t count;
};

// Some pages of each pool, to fill with zeros.
struct ClearPagesParams {
  std::vector<Bytes> first_pages;  // Each pool's.
  std::int64_t pages;              // In each pool.
  std::span<const int> numbers;
};

struct PagePair {
  int device, host;
};

// Pools, and their twins in the host's memory, with pages of the same sizes.
struct CopyPagesParams {
  std::vector<Bytes> first_pages, first_host_pages;
  PagePair pages;  // In each pool, and in each twin.
  std::span<const PagePair> numbers;
  bool to_device, to_host;
};

HF_HOST_DEVICE bool are_within(PagePair numbers, PagePair pages) {
  return numbers.device >= 0 && numbers.device < pages.device && numbers.host >= 0 &&
         numbers.host < pages.host;
}

// What is known of the history that starts in a page.
struct Record {
  std::int64_t stored, writer, options;
};

// An open `extend`. After it come the table, and from `lengths_at` on each user's length before the
// block and then each one's after it. All are int32.
struct Block {
  int users, width, lengths_at, unused;

  HF_HOST_DEVICE const int* entries() const { return reinterpret_cast<const int*>(this); }
  HF_HOST_DEVICE int page(int user, int number) const {
    return entries()[sizeof(Block) / sizeof(int) + std::int64_t{user} * width + number];
  }
  // The entries of pages that were freed behind a window repeat the first.
  HF_HOST_DEVICE bool has_freed_pages(int user) const {
    return user < users && width > 1 && page(user, 0) >= 0 && page(user, 1) == page(user, 0);
  }
  HF_HOST_DEVICE int before(int user) const {
    return user < users ? entries()[lengths_at + user] : 0;
  }
  HF_HOST_DEVICE int after(int user) const {
    return user < users ? entries()[lengths_at + users + user] : 0;
  }
};

struct AdmitParams {
  Batch batch;
  TimeVector timestamps, query_timestamps;
  const std::int64_t* checksum;
  std::int64_t options;
  Lookahead lookahead;
  Record* records;
  const Block* block;
  const Block* const* block_at;
  int* admitted;

  HF_HOST_DEVICE const Block* open_block() const { return block_at != nullptr ? *block_at : block; }

  // A block's user whom the call leaves out counts too.
  HF_HOST_DEVICE int count(const Block* open) const {
    return larger(batch.sequences, open != nullptr ? open->users : 0);
  }

  // Holds a sequence's pages against the block's, and its history against its record.
  HF_HOST_DEVICE BadValue bad_history(const Block& open, int index, std::int64_t writer, int first,
                                      int step) const {
    const PageTable& table = batch.page_table;
    for (int number = first; number < table.pages_for(open.after(index)); number += step) {
      if (table.page(index, number) != open.page(index, number))
        return bad(Bad::other_block, index);
    }
    const int before = open.before(index);
    if (records == nullptr || before <= 0) return {};
    const Record record = records[open.page(index, 0)];
    if (record.stored < before) return bad(Bad::not_stored, index, before, record.stored);
    if (!matches(record.writer, writer)) return bad(Bad::writer, index);
    return matches(record.options, options) ? BadValue{} : bad(Bad::options, index);
  }

  // Thread `first` of `step` looks at its share. Every sequence's offsets must be valid.
  HF_HOST_DEVICE BadValue bad_sequence(const Block* open, int index, std::int64_t writer, int first,
                                       int step) const {
    const int before = open != nullptr ? open->before(index) : 0;
    const int after = open != nullptr ? open->after(index) : 0;
    if (index >= batch.sequences)
      return after > before ? bad(Bad::new_counts, index, 0, after - before) : BadValue{};
    const std::int64_t rows = batch.seq_offsets[index + 1] - batch.seq_offsets[index];
    if (rows == 0 && after == before) return {};

    const PageTable& table = batch.page_table;
    const std::int64_t cached = table.cached_lengths[index];
    const std::int64_t targets = table.targets(index);
    const std::int64_t items = rows > targets ? rows - targets : 0;
    if (records != nullptr) {
      if (open == nullptr && (cached != 0 || items > 0)) return bad(Bad::no_block, index);
      if (cached != before) return bad(Bad::other_block, index);
      if (targets >= 0 && targets <= cached + rows && items != after - before)
        return bad(Bad::new_counts, index, items, after - before);
    }
    // Cached items that count as targets would move the window back.
    if (targets > rows && open != nullptr && open->has_freed_pages(index))
      return bad(Bad::num_targets, index, targets, rows);
    Sequence sequence{};
    if (const BadValue found = hstu::bad_sequence(batch, index, sequence)) return found;
    if (changes_cached(lookahead, cached, rows, items)) return bad(Bad::lookahead, index, cached);
    if (open != nullptr) {
      if (const BadValue found = bad_history(*open, index, writer, first, step)) return found;
    }
    return bad_entry(batch, sequence, timestamps, query_timestamps, first, step);
  }

  HF_HOST_DEVICE void write(const Block* open, int index, std::int64_t writer, bool is_bad) const {
    if (index < batch.sequences) {
      const bool is_empty = batch.seq_offsets[index + 1] == batch.seq_offsets[index] &&
                            batch.page_table.targets(index) == 0;
      const auto cached = static_cast<int>(batch.page_table.cached_lengths[index]);
      admitted[index] = is_bad ? -1 : cached * (is_empty ? 0 : 1);
    }
    if (open == nullptr || records == nullptr || open->after(index) == open->before(index)) return;
    Record& record = records[open->page(index, 0)];
    if (!is_bad) {
      record = {open->after(index), writer, options};
    } else if (record.stored > open->before(index)) {
      record.stored = open->before(index);
    }
  }
};

// For every CPU back end, and for every GPU back end.
#define HF_DECLARE_ADMIT_BACKEND(backend)                                                  \
  namespace backend {                                                                      \
  void checksum(const std::vector<Bytes>& tensors, std::int64_t seed, std::int64_t* parts, \
                Call& call);                                                               \
  void run(const ClearPagesParams& params, Call& call);                                    \
  void run(const CopyPagesParams& params, Call& call);                                     \
  void run(const AdmitParams& problem, Call& call);                                        \
  }

HF_DECLARE_ADMIT_BACKEND(reference)
HF_DECLARE_ADMIT_BACKEND(sm80)

}  // namespace hyperfuse::hstu
