// What `top_k` and `rank` share on a GPU: the queries' states, the excluded items and the scan.
#pragma once

#include "gpu/launch.cuh"
#include "retrieval/top_k/gpu/scan.hpp"

namespace hyperfuse::retrieval::sm80 {

// The excluded pairs of a query and an item, as a hash set with linear probing. 0 is a free slot.
struct ExcludedSet {
  Key* slots = nullptr;
  int bits = 0;  // Of their number.

  // Returns whether the pair is new.
  HF_DEVICE bool insert(int query, std::uint32_t item) const {
    const Key pair = pair_of(query, item);
    return probe(pair, [&](Key* slot) { return atomicCAS(slot, 0, pair); }) == 0;
  }

  HF_DEVICE bool holds(int query, std::uint32_t item) const {
    return slots != nullptr &&
           probe(pair_of(query, item), [](const Key* slot) { return *slot; }) != 0;
  }

 private:
  static HF_DEVICE Key pair_of(int query, std::uint32_t item) {
    return static_cast<Key>(query + 1) << 32U | item;
  }

  // Returns what `read` gave for the first slot that is free or has the pair.
  HF_DEVICE Key probe(Key pair, const auto& read) const {
    constexpr Key kGoldenRatio = 0x9E3779B97F4A7C15;
    const Key mixed = pair * kGoldenRatio;
    for (Key slot = (mixed ^ mixed >> 32U) * kGoldenRatio >> (64 - bits);; ++slot) {
      const Key found = read(slots + (slot & ((Key{1} << bits) - 1)));
      if (found == 0 || found == pair) return found;
    }
  }
};

struct alignas(8) Pair {
  int query, item;
};

struct Search {
  QueryState* states;  // [T + 1]. If the last is void, the offsets are bad.
  ExcludedSet excluded;
  Pair*
      distinct;  // If wanted, each entry of `exclude`, with kNoItem for all but one of its repeats.
};

Search begin_search(const SearchParams& params, bool lists_distinct, Call& call);

// With the kernel that the call has chosen.
void enqueue_scan(const Scan& scan, Call& call);

inline int tiles_of(const Embeddings& embeddings) {
  return static_cast<int>(ceil_div<std::int64_t>(embeddings.items, kTileItems));
}

}  // namespace hyperfuse::retrieval::sm80
