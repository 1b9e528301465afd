// The argument tables of `top_k` and `rank`.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/retrieval.hpp"

namespace hyperfuse::retrieval {

inline constexpr std::tuple kSearchArguments{HF_TENSOR(search.query), HF_TENSOR(search.table),
                                             HF_OPTIONAL(search.exclude),
                                             HF_OPTIONAL(search.exclude_offsets)};

inline constexpr auto kTopK = make_operator<TopKArgs>(
    "retrieval_top_k",
    std::tuple{kSearchArguments, HF_SETTING(k).with(kSymbolic), table::AllowTf32{}},
    std::tuple{HF_TENSOR(scores), HF_TENSOR(rows)});

inline constexpr auto kRank = make_operator<RankArgs>(
    "retrieval_rank", std::tuple{kSearchArguments, HF_TENSOR(targets), table::AllowTf32{}},
    std::tuple{HF_TENSOR(ranks)});

void plan(const TopKArgs& args, Call& call);
void plan(const RankArgs& args, Call& call);

}  // namespace hyperfuse::retrieval
