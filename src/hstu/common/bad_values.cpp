#include "hstu/common/bad_values.hpp"

#include <sstream>
#include <stdexcept>
#include <string>

#include "core/check.hpp"

namespace hyperfuse::hstu {

void reject_value(const BadValue& bad) {
  using std::to_string;
  const std::string got = to_string(bad.got);
  const std::string limit = to_string(bad.limit);
  const std::string real = (std::ostringstream{} << bad.real).str();
  const std::string at_index = " at index " + to_string(bad.index);
  const std::string entry = got + at_index;
  const std::string in_sequence = " in sequence " + to_string(bad.index);
  const std::string in_head = " for head " + to_string(bad.index);
  const auto kind = static_cast<Bad>(bad.kind);
  switch (kind) {
    case Bad::seq_offsets:
      reject_offsets("seq_offsets", "k", bad);
    case Bad::q_offsets:
      reject_offsets("q_offsets", "q", bad);
    case Bad::page_offsets:
      reject_offsets("page_offsets", "page_table", bad);
    case Bad::offsets_of_x:
      reject_offsets("seq_offsets", "x", bad);
    case Bad::seq_lengths:
    case Bad::q_lengths:
      reject(kind == Bad::q_lengths ? "q_lengths" : "seq_lengths",
             "0 to the " + limit + " rows of its slot", entry);
    case Bad::cached_lengths:
      reject("cached_lengths", "at least 0, and a sequence of at most 2^30 items", entry);
    case Bad::last_page_lengths:
      reject("last_page_lengths", "0 to the page size, and a sequence of at most 2^30 items",
             entry);
    case Bad::surplus_queries:
      reject("q_offsets",
             "at most as many queries as the " + limit +
                 " items, since there is a bias, a mask, or a time bias without query_timestamps",
             got + in_sequence);
    case Bad::num_targets:
      reject("num_targets", "0 to the " + limit + " items of its sequence", entry);
    case Bad::num_contexts:
      reject("num_contexts", "at least 0", entry);
    case Bad::max_seq_len:
      reject("max_seq_len", "room in bias and mask for the " + got + " items" + in_sequence, limit);
    case Bad::table_width:
      reject("page_table", to_string(bad.other) + " pages for the " + got + " items" + in_sequence,
             "rows of " + limit);
    case Bad::page:
      reject("page_table", "numbers of the " + limit + " pages",
             got + " for page " + to_string(bad.other) + in_sequence);
    case Bad::timestamps:
    case Bad::query_timestamps:
      reject(kind == Bad::timestamps ? "timestamps" : "query_timestamps",
             "finite values within 2^63 of 0", real + at_index);
    case Bad::event_time:
      reject("timestamps", "finite values", real + " at element " + to_string(bad.index));
    case Bad::bucket:
      reject("buckets", "0 to " + limit, got + " at element " + to_string(bad.index));
    case Bad::k_scale:
    case Bad::v_scale:
      reject(
          kind == Bad::k_scale ? "k_scale" : "v_scale", "positive and finite values",
          real + in_head +
              (bad.real < 0 ? ". A cache has its own only for a plain input_norm and uvqk" : ""));
    case Bad::k_saturates:
    case Bad::v_saturates:
      reject(kind == Bad::k_saturates ? "k_scale" : "v_scale",
             "one under which no new value saturates FP8",
             "one that is too small" + in_head +
                 ". Give a larger one, or use a cache whose scales were never set");
    case Bad::slot_length:
      reject("cache", "lengths from 0 to its capacity of " + limit, entry);
    case Bad::slot_capacity:
      reject("cache", "room for " + got + " items" + in_sequence, "a capacity of " + limit);
    case Bad::slot_writer:
    case Bad::writer:
      reject("cache", "items that the model's present weights and settings wrote",
             "others" + in_sequence +
                 ". Call the cache's reset_parameters() when the model changes, and send whole "
                 "histories again");
    case Bad::slot_lengths_differ:
      reject("cache", "the " + limit + " items that the layer before now has",
             got + in_sequence +
                 ", as when a call that failed part-way is repeated. Set that length to 0 in every "
                 "layer's cache");
    case Bad::no_block:
      reject("page_table", "one from the cache's open `extend` block",
             "one outside its block. Call the stack inside `with cache.extend(...)`");
    case Bad::other_block:
      reject("page_table", "the pages and cached_lengths that the open `extend` block gave",
             "others" + in_sequence);
    case Bad::new_counts:
      reject("seq_offsets", "new_counts' " + limit + " items beside the targets" + in_sequence,
             got);
    case Bad::not_stored:
      reject("cached_lengths", "at most the " + limit + " items that every layer stored",
             got + in_sequence + ". Ask the cache's `lengths` again");
    case Bad::options:
      reject("cache", "items that were stored with this call's attention options",
             "others" + in_sequence + ". Drop that user, or pass the same options in every call");
    case Bad::lookahead:
      reject("cache",
             "one from new_cache(approximate=True), since causal=False, a context or a "
             "full-attention tail lets new rows change the cached items of later layers",
             "new rows after " + got + " cached ones" + in_sequence);
  }
  throw std::logic_error("a bad value has no message");
}

}  // namespace hyperfuse::hstu
