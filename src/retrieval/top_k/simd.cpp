#include "retrieval/top_k/simd.hpp"

#include <bit>

#include "simd/vector.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {
namespace {

int filter(const ScoreTile& given, Hit* hits) {
  const ScoreTile tile = given;
  int found = 0;
  for (int query = 0; query < tile.queries; query += kLanes) {
    const Floats thresholds = load(tile.thresholds + query);
    for (int item = 0; item < tile.items; ++item) {
      const Ints reaches = load(tile.scores[item] + query) >= thresholds;
      for (unsigned lanes = kAllLanes ^ equal_lanes(reaches, Ints{}); lanes != 0;
           lanes &= lanes - 1) {
        hits[found++] = {static_cast<std::uint16_t>(item),
                         static_cast<std::uint16_t>(query + std::countr_zero(lanes))};
      }
    }
  }
  return found;
}

void count(const ScoreTile& tile, std::int32_t* counts) {
  for (int query = 0; query < tile.queries; query += kLanes) {
    const Floats thresholds = load(tile.thresholds + query);
    Ints found{};
    // A comparison gives -1 for true.
    for (int item = 0; item < tile.items; ++item)
      found -= load(tile.scores[item] + query) >= thresholds;
    store_bytes(counts + query, found);
  }
}

}  // namespace

constinit const SearchKernels kSearchKernels{filter, count};

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
