// Reads a tile of keys that lies partly or wholly in pages.
#pragma once

#include "hstu/attention/params.hpp"
#include "simd/machine.hpp"

namespace hyperfuse::hstu::cpu {

// Fills a row of `target` for each of `keys`, which are all cached, with the values that it stands
// for.
void load_from_pages(const simd::Machine& machine, const AttentionParams& problem,
                     const Pages& pages, const Sequence& sequence, int kv_head, Range keys,
                     int width, simd::Tile target);

}  // namespace hyperfuse::hstu::cpu
