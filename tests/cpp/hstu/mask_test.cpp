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
    const bool in_tail = masks.full_tail > 0 && id(query) >= top - masks.full_tail;
    const bool in_reach = masks.window == 0 || distance <= masks.window || in_tail;
    return ((query == key || distance > 0) && in_reach) ||
           (masks.context > 0 && id(query) == 0 && id(key) < top);
  }

  friend std::ostream& operator<<(std::ostream& out, const Rule& rule) {
    return out << "causal " << rule.masks.causal << ", window " << rule.masks.window << ", tail "
               << rule.masks.full_tail << ", context " << rule.masks.context << ", length "
               << rule.length << ", targets " << rule.targets;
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
    for (int own = 0; own < rule.length; ++own) {
      const Spans keys = visibility.keys_seen_by({own, own + 1});
      const Spans queries = visibility.queries_that_see({own, own + 1});
      for (int other = -1; other <= rule.length; ++other) {
        const bool exists = other >= 0 && other < rule.length;
        ASSERT_EQ(keys.holds(other), exists && rule(own, other)) << rule << ", query " << own;
        ASSERT_EQ(queries.holds(other), exists && rule(other, own)) << rule << ", key " << own;
      }
    }
  }
}

constexpr int kOwnRows = 4;
constexpr int kStreamedRows = 3;

// A walk meets each visible pair once, and each tile's edge is enough to hide the others.
template <bool kOwnsKeys>
bool walk_is_right(const Rule& rule, const OwnTile& own) {
  const int start = kOwnsKeys ? own.sequence.first_query : 0;
  std::vector<int> visits(rule.length + kStreamedRows);
  std::vector<Edge> edges(visits.size(), Edge::any);
  Walk<kOwnsKeys, kOwnRows, kStreamedRows> walk(rule.masks, own);
  for (StreamedTile tile{}; !tile.is_last;) {
    tile = walk.take();
    if (tile.first < start || tile.first >= rule.length) return false;
    for (int at = tile.first; at < tile.first + kStreamedRows; ++at) {
      ++visits[at];
      edges[at] = tile.edge;
    }
  }
  for (int row = own.first; row < std::min(own.first + kOwnRows, rule.length); ++row) {
    for (int at = start; at < rule.length; ++at) {
      const auto [query, key] = kOwnsKeys ? std::pair(at, row) : std::pair(row, at);
      const bool visible = rule(query, key);

      if (visible ? visits[at] != 1 : edges[at] == Edge::none) return false;
      if (edges[at] == Edge::diagonal && visible != (key <= query)) return false;
    }
  }
  return true;
}

TEST(Walk, MeetsEveryVisiblePairOnceAndMasksTheRest) {
  for (const Rule& rule : small_rules()) {
    for (const int first_query : {0, rule.length / 2}) {
      const Sequence sequence{0, rule.length, std::max(rule.targets, 0), first_query, 0, 0};
      for (int first = 0; first < rule.length; ++first) {
        const OwnTile own{sequence, first, OwnTile::kAllSlices};
        ASSERT_TRUE(walk_is_right<true>(rule, own)) << rule << ", keys from " << first;
        ASSERT_TRUE(walk_is_right<false>(rule, own)) << rule << ", queries from " << first;
      }
    }
  }
}

// How many tiles of 128 a walk takes, and how many of them it masks.
template <bool kOwnsKeys>
std::pair<int, int> tiles_met(MaskSettings masks, int targets, int first) {
  Walk<kOwnsKeys, 128, 128> walk(masks, {{0, 4096, targets, 0, 0, 0}, first, OwnTile::kAllSlices});
  std::pair counts{0, 0};
  for (StreamedTile tile{}; !tile.is_last; ++counts.first) {
    tile = walk.take();
    counts.second += tile.edge == Edge::none ? 0 : 1;
  }
  return counts;
}

TEST(Walk, SkipsWhatIsInvisibleAndMasksOnlyEdges) {
  EXPECT_EQ(tiles_met<false>({true, 0, 0, 0}, 0, 1024), std::pair(9, 1));
  EXPECT_EQ(tiles_met<true>({true, 0, 0, 0}, 0, 1024), std::pair(24, 1));
  EXPECT_EQ(tiles_met<false>({false, 0, 0, 0}, 0, 1024), std::pair(32, 0));
  EXPECT_EQ(tiles_met<false>({true, 256, 0, 0}, 0, 1024), std::pair(3, 2));
  // The history and the diagonal, but not the other targets between them.
  EXPECT_EQ(tiles_met<false>({true, 0, 0, 0}, 3072, 3968), std::pair(9, 1));
  // The context, the window and the tail.
  EXPECT_EQ(tiles_met<true>({true, 256, 128, 1}, 0, 1024).first, 5);
}

}  // namespace
}  // namespace hyperfuse::hstu
