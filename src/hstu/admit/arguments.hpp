// The operators by which a cache knows who wrote its contents, and who may. They serve the Python
// layers, and are not part of the C++ API.
#pragma once

#include <vector>

#include "core/argument_table.hpp"

namespace hyperfuse::hstu {

// Weights on another device than `like`, such as offloaded ones, are left out.
struct ChecksumArgs {
  Input like = {};
  std::vector<Memory> weights = {};
  std::int64_t seed = 0;
  Output parts = {};  // int64 [kChecksumParts]
};

// Fills some pages of each pool with zeros.
struct ClearPagesArgs {
  std::vector<Memory> pools = {};
  Input numbers = {};  // int32, contiguous
};

// Copies pages between each pool and its twin in the host's memory. Both ways at once is a swap.
struct CopyPagesArgs {
  std::vector<Memory> pools = {};
  std::vector<Memory> host_pools = {};  // Pinned, if `pools` are on a GPU.
  Input numbers = {};                   // int32 [pages, 2], contiguous: in a pool, and in its twin
  bool to_device = false, to_host = false;
};

// A call on a `PagedCache`, before its first layer.
struct AdmitArgs {
  Input page_table = {}, cached_lengths = {}, seq_offsets = {};
  std::optional<Input> num_targets, num_contexts, timestamps, query_timestamps;
  std::vector<Memory> weights = {};
  std::int64_t rows = 0, page_size = 0, seed = 0;
  std::int64_t options = 0;  // A hash of the call's own.
  std::int64_t lookahead = 0;
  // Without them the caller allocates its own pages, and only `lookahead` is checked.
  std::optional<Output> records;   // int64 [pages, 3]
  std::optional<Input> block;      // int32
  bool is_address = false;         // Then `block` is an int64 that holds its address, or 0.
  std::vector<Memory> pages = {};  // Only for Python to find a graph's cache by.
  Output admitted = {};            // int32 [B]: `cached_lengths`, or -1 for a sequence that is not
};

inline constexpr auto kChecksum = make_operator<ChecksumArgs>(
    "hstu_checksum",
    std::tuple{HF_TENSOR(like), TensorList{"weights", HF_MEMBER(weights)}, HF_SETTING(seed)},
    std::tuple{HF_TENSOR(parts)});

inline constexpr auto kClearPages = make_operator<ClearPagesArgs>(
    "hstu_clear_pages",
    std::tuple{TensorList{"pools", HF_MEMBER(pools), {.in_place = true}}, HF_TENSOR(numbers)},
    std::tuple{});

inline constexpr auto kCopyPages = make_operator<CopyPagesArgs>(
    "hstu_copy_pages",
    std::tuple{TensorList{"pools", HF_MEMBER(pools), {.in_place = true}},
               TensorList{"host_pools", HF_MEMBER(host_pools), {.in_place = true}},
               HF_TENSOR(numbers), HF_SETTING(to_device), HF_SETTING(to_host)},
    std::tuple{});

inline constexpr std::tuple kCallArguments{HF_TENSOR(page_table),
                                           HF_TENSOR(cached_lengths),
                                           HF_TENSOR(seq_offsets),
                                           HF_OPTIONAL(num_targets),
                                           HF_OPTIONAL(num_contexts),
                                           HF_OPTIONAL(timestamps),
                                           HF_OPTIONAL(query_timestamps),
                                           TensorList{"weights", HF_MEMBER(weights)},
                                           HF_SETTING(rows).with(kSymbolic),
                                           HF_SETTING(page_size),
                                           HF_SETTING(seed),
                                           HF_SETTING(options),
                                           HF_SETTING(lookahead)};
inline constexpr std::tuple kAdmitted{HF_TENSOR(admitted)};

inline constexpr auto kAdmit = make_operator<AdmitArgs>(
    "hstu_admit",
    std::tuple{kCallArguments,
               Tensor{"records", HF_MEMBER(records), {.optional = true, .in_place = true}},
               HF_OPTIONAL(block), HF_SETTING(is_address)},
    kAdmitted);

// What a graph holds. Python replaces its kernel, so this one serves a process without a cache.
inline constexpr auto kBeginCall = make_operator<AdmitArgs>(
    "hstu_begin_call", std::tuple{kCallArguments, TensorList{"pages", HF_MEMBER(pages)}},
    kAdmitted);

void plan(const ChecksumArgs& args, Call& call);
void plan(const ClearPagesArgs& args, Call& call);
void plan(const CopyPagesArgs& args, Call& call);
void plan(const AdmitArgs& args, Call& call);

}  // namespace hyperfuse::hstu
