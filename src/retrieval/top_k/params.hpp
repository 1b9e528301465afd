// A checked call of `top_k` or `rank`.
#pragma once

#include "core/dispatch.hpp"
#include "core/range.hpp"
#include "retrieval/common/params.hpp"
#include "retrieval/top_k/formulas.hpp"

namespace hyperfuse::retrieval {

// A flat list of items, of which each query has a run.
struct Exclusions {
  Integers items = {};
  std::int64_t count = 0;
  Integers offsets = {};
  std::int64_t per_query = 0;  // Without offsets.

  HF_HOST_DEVICE Range64 of(int query) const {
    if (offsets) return {offsets[query], offsets[query + 1]};
    return {query * per_query, (query + 1) * per_query};
  }

  HF_HOST_DEVICE BadValue bad_run(int query) const {
    return offsets ? bad_offsets(Bad::exclude_offsets, offsets, query, count) : BadValue{};
  }
};

struct SearchParams : Embeddings {
  Exclusions exclude = {};

  HF_HOST_DEVICE BadValue bad_exclusion(std::int64_t entry) const {
    const std::int64_t item = exclude.items[entry];
    return item == kNoItem || is_item(item) ? BadValue{} : bad(Bad::exclude, entry, item, items);
  }
};

struct TopKParams : SearchParams {
  int k = 0;
  OutputPtr scores = {};
  std::int64_t* rows = nullptr;
};

struct RankParams : SearchParams {
  Integers targets = {};
  std::int64_t* ranks = nullptr;

  HF_HOST_DEVICE std::int64_t no_rank() const { return std::int64_t{items} + 1; }

  HF_HOST_DEVICE BadValue bad_target(int query) const {
    return is_item(targets[query]) ? BadValue{} : bad(Bad::target, query, targets[query], items);
  }
};

// The GPU's `run` serves Hopper too, where it takes the scans of sm90.cu.
HF_DECLARE_BACKENDS(TopKParams)
HF_DECLARE_BACKENDS(RankParams)

}  // namespace hyperfuse::retrieval
