// The ranges that the kernels use, against the rule as it is stated pair by pair.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "hstu/attention/gpu/block_range.hpp"

namespace hyperfuse::hstu {
namespace {

struct Rule {
  MaskSettings masks;
  int context;
  int length;
  int targets;  // -1 if there are no counts at all.

  Sequence sequence(int first_query = 0) const {
    return {0, length, std::max(targets, 0), first_query, 0, 0, context};
  }

  bool operator()(int query, int key) const {
    const int shift = std::max(context - 1, 0);
    const int history = length - std::max(targets, 0);
    const int group = masks.target_group.divisor();
    const std::int64_t top = history - shift;
    const auto id = [&](int position) {
      const std::int64_t unlimited = std::max(position - shift, 0);
      return targets < 0 ? unlimited
                         : std::min(unlimited, top) + std::max(position - history, 0) % group;
    };
    if (std::min(query, key) >= history && (query - history) / group != (key - history) / group)
      return false;
    const std::int64_t distance =
        masks.causal ? id(query) - id(key) : std::abs(id(query) - id(key));
    const bool in_tail =
        masks.min_full_attn_seq_len > 0 && id(query) >= top - masks.min_full_attn_seq_len;
    const bool in_reach = masks.window == 0 || distance <= masks.window || in_tail;
    return ((query == key || distance > 0) && in_reach) ||
           (context > 0 && id(query) == 0 && id(key) < top);
  }

  friend std::ostream& operator<<(std::ostream& out, const Rule& rule) {
    return out << "causal " << rule.masks.causal << ", window " << rule.masks.window << ", tail "
               << rule.masks.min_full_attn_seq_len << ", groups of "
               << rule.masks.target_group.divisor() << ", context " << rule.context << ", length "
               << rule.length << ", targets " << rule.targets;
  }
};

constexpr int kMost = kMaxCount;

std::vector<MaskSettings> small_settings() {
  std::vector<MaskSettings> settings;
  for (const int window : {0, 1, 2, 5, kMost}) {
    for (const int tail : {0, 1, 3, 7, kMost}) {
      for (const int group : {1, 3, kMost}) {
        settings.push_back({true, window, tail, FastDivmod(group)});
        settings.push_back({false, window, tail, FastDivmod(group)});
      }
    }
  }
  return settings;
}

std::vector<Rule> small_rules() {
  std::vector<Rule> rules;
  for (const MaskSettings& masks : small_settings()) {
    for (const int context : {0, 1, 2, 5, 12, kMost}) {
      for (const int length : {1, 2, 5, 12, 17}) {
        for (int targets = -1; targets <= length; ++targets)
          rules.push_back({masks, context, length, targets});
      }
    }
  }
  return rules;
}

TEST(Visibility, SeesFollowsTheRule) {
  for (const Rule& rule : small_rules()) {
    const Visibility visibility(rule.masks, rule.sequence());
    for (int pair = 0; pair < rule.length * rule.length; ++pair) {
      const auto [query, key] = std::div(pair, rule.length);
      ASSERT_EQ(visibility.sees(query, key), rule(query, key))
          << rule << ", query " << query << ", key " << key;
    }
  }
}

TEST(Visibility, RangesOfOnePositionAreExactOrSaySo) {
  for (const Rule& rule : small_rules()) {
    const Visibility visibility(rule.masks, rule.sequence());
    const bool is_exact = visibility.has_exact_ranges();
    ASSERT_TRUE(is_exact || rule.masks.target_group.divisor() > 1) << rule;
    const auto suits = [&](bool holds, bool sees) { return holds == sees || (holds && !is_exact); };
    for (int position = 0; position < rule.length; ++position) {
      const RangeSet keys = visibility.keys_seen_by({position, position + 1});
      const RangeSet queries = visibility.queries_that_see({position, position + 1});
      for (int other = -1; other <= rule.length; ++other) {
        const bool exists = other >= 0 && other < rule.length;
        ASSERT_TRUE(suits(keys.holds(other), exists && rule(position, other)))
            << rule << ", query " << position;
        // A surplus query has a negative position.
        const bool sees =
            other < 0 ? visibility.sees(other, position) : exists && rule(other, position);
        ASSERT_TRUE(suits(queries.holds(other), sees)) << rule << ", key " << position;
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
      for (int first = 0; first < rule.length; ++first) {
        const MTile m_tile{rule.sequence(first_query), first, MTile::kNoSplit};
        ASSERT_TRUE(block_range_is_right<true>(rule, m_tile)) << rule << ", keys from " << first;
        ASSERT_TRUE(block_range_is_right<false>(rule, m_tile))
            << rule << ", queries from " << first;
      }
    }
  }
}

// How many tiles of 128 a walk takes, and how many of them it masks.
template <bool kIsKvPass>
std::pair<int, int> tiles_visited(MaskSettings masks, int targets, int first, int context = 0,
                                  const BlockMask* block_mask = nullptr) {
  BlockRange<kIsKvPass, 128, 128> block_range(
      masks, {{0, 4096, targets, 0, 0, 0, context}, first, MTile::kNoSplit}, block_mask);
  std::pair counts{0, 0};
  for (NTile tile{}; !tile.is_last; ++counts.first) {
    tile = block_range.next(block_mask);
    counts.second += tile.mask_mode == MaskMode::none && !tile.has_key_ranges ? 0 : 1;
  }
  return counts;
}

TEST(BlockRange, SkipsInvisibleTilesAndMasksOnlyPartialOnes) {
  EXPECT_EQ(tiles_visited<false>({true, 0, 0}, 0, 1024), std::pair(9, 1));
  EXPECT_EQ(tiles_visited<true>({true, 0, 0}, 0, 1024), std::pair(24, 1));
  EXPECT_EQ(tiles_visited<false>({false, 0, 0}, 0, 1024), std::pair(32, 0));
  EXPECT_EQ(tiles_visited<false>({true, 256, 0}, 0, 1024), std::pair(3, 2));
  // The history and the diagonal, but not the other targets between them.
  EXPECT_EQ(tiles_visited<false>({true, 0, 0}, 3072, 3968), std::pair(9, 1));
  EXPECT_EQ(tiles_visited<false>({true, 0, 0, FastDivmod(16)}, 3072, 3968), std::pair(9, 1));
  // The context, the window and the tail.
  EXPECT_EQ(tiles_visited<true>({true, 256, 128}, 0, 1024, 1).first, 5);
}

TEST(BlockRange, AContextLeavesTheDiagonalsPastItTheCausalMask) {
  const MaskSettings masks{true, 0, 0};
  const MTile tile{{0, 4096, 0, 0, 0, 0, 8}, 1024, MTile::kNoSplit};
  BlockRange<true, 128, 128> queries(masks, tile);
  EXPECT_EQ(queries.next().mask_mode, MaskMode::general);
  EXPECT_EQ(queries.next().mask_mode, MaskMode::causal);
  BlockRange<false, 128, 128> keys(masks, tile);
  for (int i = 0; i < 8; ++i) EXPECT_EQ(keys.next().mask_mode, MaskMode::none);
  EXPECT_EQ(keys.next().mask_mode, MaskMode::causal);
}

TEST(BlockRange, SkipsTilesOutsideTheKeyRanges) {
  // Blocks 0, 6, 7, 8 and 20, of which 0 and 7 are full. The last is not causal.
  const BlockMask mask{.origin = 0, .log2_block = 7, .any = {0x1001C1}, .full = {0x81}};
  EXPECT_EQ(tiles_visited<false>({true, 0, 0}, 0, 1024, 0, &mask), std::pair(4, 2));
}

}  // namespace
}  // namespace hyperfuse::hstu
