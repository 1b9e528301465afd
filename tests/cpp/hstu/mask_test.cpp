// The ranges that the kernels use, against the rule as it is stated pair by pair.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "hstu/gpu/block_range.hpp"

namespace hyperfuse::hstu {
namespace {

struct Rule {
  MaskSettings masks;
  int length;
  int targets;  // -1 if there are no counts at all.

  bool operator()(int query, int key) const {
    const int shift = std::max(masks.context - 1, 0);
    const std::int64_t top = length - shift - std::max(targets, 0);
    const auto id = [&](int position) {
      const std::int64_t unlimited = std::max(position - shift, 0);
      return targets < 0 ? unlimited : std::min(unlimited, top);
    };
    const std::int64_t distance =
        masks.causal ? id(query) - id(key) : std::abs(id(query) - id(key));
    const bool in_tail =
        masks.min_full_attn_seq_len > 0 && id(query) >= top - masks.min_full_attn_seq_len;
    const bool in_reach = masks.window == 0 || distance <= masks.window || in_tail;
    return ((query == key || distance > 0) && in_reach) ||
           (masks.context > 0 && id(query) == 0 && id(key) < top);
  }

  friend std::ostream& operator<<(std::ostream& out, const Rule& rule) {
    return out << "causal " << rule.masks.causal << ", window " << rule.masks.window << ", tail "
               << rule.masks.min_full_attn_seq_len << ", context " << rule.masks.context
               << ", length " << rule.length << ", targets " << rule.targets;
  }
};

std::vector<Rule> small_rules() {
  constexpr int kMost = kMaxCount;
  std::vector<MaskSettings> settings;
  for (const int window : {0, 1, 2, 5, kMost}) {
    for (const int tail : {0, 1, 3, 7, kMost}) {
      for (const int context : {0, 1, 2, 5, 12, kMost}) {
        settings.push_back({true, window, tail, context});
        settings.push_back({false, window, tail, context});
      }
    }
  }
  std::vector<Rule> rules;
  for (const MaskSettings& masks : settings) {
    for (const int length : {1, 2, 5, 12, 17}) {
      for (int targets = -1; targets <= length; ++targets)
        rules.push_back({masks, length, targets});
    }
  }
  return rules;
}

TEST(Visibility, RangesOfOnePositionAreExact) {
  for (const Rule& rule : small_rules()) {
    const Visibility visibility(rule.masks, rule.length, std::max(rule.targets, 0));
    for (int position = 0; position < rule.length; ++position) {
      const RangeSet keys = visibility.keys_seen_by({position, position + 1});
      const RangeSet queries = visibility.queries_that_see({position, position + 1});
      for (int other = -1; other <= rule.length; ++other) {
        const bool exists = other >= 0 && other < rule.length;
        ASSERT_EQ(keys.holds(other), exists && rule(position, other))
            << rule << ", query " << position;
        ASSERT_EQ(queries.holds(other), exists && rule(other, position))
            << rule << ", key " << position;
      }
    }
  }
}

constexpr int kBlockM = 4;
constexpr int kBlockN = 3;

// A walk meets each visible pair once, and each tile's edge is enough to hide the others.
template <bool kIsKvPass>
bool block_range_is_right(const Rule& rule, const MTile& m_tile) {
  const int start = kIsKvPass ? m_tile.sequence.first_query : 0;
  std::vector<int> visits(rule.length + kBlockN);
  std::vector<MaskMode> modes(visits.size(), MaskMode::general);
  BlockRange<kIsKvPass, kBlockM, kBlockN> block_range(rule.masks, m_tile);
  for (NTile tile{}; !tile.is_last;) {
    tile = block_range.next();
    if (tile.first < start || tile.first >= rule.length) return false;
    for (int at = tile.first; at < tile.first + kBlockN; ++at) {
      ++visits[at];
      modes[at] = tile.mask_mode;
    }
  }
  for (int row = m_tile.first; row < std::min(m_tile.first + kBlockM, rule.length); ++row) {
    for (int at = start; at < rule.length; ++at) {
      const auto [query, key] = kIsKvPass ? std::pair(at, row) : std::pair(row, at);
      const bool visible = rule(query, key);

      if (visible ? visits[at] != 1 : modes[at] == MaskMode::none) return false;
      if (modes[at] == MaskMode::causal && visible != (key <= query)) return false;
    }
  }
  return true;
}

TEST(BlockRange, VisitsEveryVisiblePairOnceAndMasksTheRest) {
  for (const Rule& rule : small_rules()) {
    for (const int first_query : {0, rule.length / 2}) {
      const Sequence sequence{0, rule.length, std::max(rule.targets, 0), first_query, 0, 0};
      for (int first = 0; first < rule.length; ++first) {
        const MTile m_tile{sequence, first, MTile::kNoSplit};
        ASSERT_TRUE(block_range_is_right<true>(rule, m_tile)) << rule << ", keys from " << first;
        ASSERT_TRUE(block_range_is_right<false>(rule, m_tile))
            << rule << ", queries from " << first;
      }
    }
  }
}

// How many tiles of 128 a walk takes, and how many of them it masks.
template <bool kIsKvPass>
std::pair<int, int> tiles_visited(MaskSettings masks, int targets, int first) {
  BlockRange<kIsKvPass, 128, 128> block_range(
      masks, {{0, 4096, targets, 0, 0, 0}, first, MTile::kNoSplit});
  std::pair counts{0, 0};
  for (NTile tile{}; !tile.is_last; ++counts.first) {
    tile = block_range.next();
    counts.second += tile.mask_mode == MaskMode::none ? 0 : 1;
  }
  return counts;
}

TEST(BlockRange, SkipsInvisibleTilesAndMasksOnlyPartialOnes) {
  EXPECT_EQ(tiles_visited<false>({true, 0, 0, 0}, 0, 1024), std::pair(9, 1));
  EXPECT_EQ(tiles_visited<true>({true, 0, 0, 0}, 0, 1024), std::pair(24, 1));
  EXPECT_EQ(tiles_visited<false>({false, 0, 0, 0}, 0, 1024), std::pair(32, 0));
  EXPECT_EQ(tiles_visited<false>({true, 256, 0, 0}, 0, 1024), std::pair(3, 2));
  // The history and the diagonal, but not the other targets between them.
  EXPECT_EQ(tiles_visited<false>({true, 0, 0, 0}, 3072, 3968), std::pair(9, 1));
  // The context, the window and the tail.
  EXPECT_EQ(tiles_visited<true>({true, 256, 128, 1}, 0, 1024).first, 5);
}

}  // namespace
}  // namespace hyperfuse::hstu
