// The argument tables of `concat` and `split`. Each part has its own arguments, since a list could
// not mix tensors and numbers.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/jagged.hpp"

namespace hyperfuse::jagged {

#define HF_LATER_PARTS(entry) entry(2), entry(3), entry(4), entry(5), entry(6), entry(7)
#define HF_PART_OFFSETS(i)                                                   \
  std::tuple {                                                               \
    added_tensor("offsets" #i, HF_MEMBER(part_offsets[i].offsets)),          \
        Setting{"length" #i, HF_MEMBER(part_offsets[i].length)}.with(kCount) \
  }
#define HF_PART(i) added_tensor("part" #i, HF_MEMBER(parts[i]))
#define HF_TOTAL(i) Setting{"total" #i, HF_MEMBER(totals[i])}.with(kCount)

inline constexpr table::Traits kCount{.symbolic = true, .has_default = true};
inline constexpr std::tuple kPartOffsets{Setting{"count", HF_MEMBER(count)}, HF_PART_OFFSETS(0),
                                         HF_PART_OFFSETS(1), HF_LATER_PARTS(HF_PART_OFFSETS)};
inline constexpr std::tuple kFirstParts{Tensor{"part0", HF_MEMBER(parts[0])},
                                        Tensor{"part1", HF_MEMBER(parts[1])}};
inline constexpr std::tuple kLaterParts{HF_LATER_PARTS(HF_PART)};

inline constexpr auto kConcat =
    make_operator<ConcatArgs>("jagged_concat", std::tuple{kFirstParts, kPartOffsets, kLaterParts},
                              std::tuple{HF_TENSOR(values), HF_TENSOR(offsets)});

inline constexpr auto kSplit = make_operator<SplitArgs>(
    "jagged_split",
    std::tuple{HF_TENSOR(values), kPartOffsets, HF_TOTAL(0), HF_TOTAL(1), HF_LATER_PARTS(HF_TOTAL)},
    std::tuple{kFirstParts, kLaterParts});

void plan(const ConcatArgs& args, Call& call);
void plan(const SplitArgs& args, Call& call);

}  // namespace hyperfuse::jagged
