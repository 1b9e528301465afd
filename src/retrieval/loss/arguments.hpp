// The argument tables of `sampled_softmax_loss` and its backward.
#pragma once

#include "core/argument_table.hpp"
#include "hyperfuse/retrieval.hpp"

namespace hyperfuse::retrieval {

inline constexpr std::tuple kLossArguments{
    HF_TENSOR(query),        HF_TENSOR(table),       HF_TENSOR(targets),     HF_OPTIONAL(sampled),
    HF_OPTIONAL(weights),    HF_OPTIONAL(positives), HF_OPTIONAL(table_ids), HF_OPTIONAL(log_q),
    HF_SETTING(temperature), HF_SETTING(normalize),  HF_SETTING(eps),        HF_SETTING(reduction),
    table::AllowTf32{}};

inline constexpr auto kLoss =
    make_operator<SampledSoftmaxLossArgs>("retrieval_sampled_softmax_loss", kLossArguments,
                                          std::tuple{HF_TENSOR(loss), HF_TENSOR(saved)});

inline constexpr auto kLossBackward = make_operator<SampledSoftmaxLossBackwardArgs>(
    "retrieval_sampled_softmax_loss_backward",
    std::tuple{
        HF_TENSOR(grad_loss), HF_TENSOR(saved), request<bool>("wants_table", HF_MEMBER(grad_table)),
        request<bool>("wants_positives", HF_MEMBER(grad_positives)), of_forward(kLossArguments)},
    std::tuple{HF_TENSOR(grad_query), HF_OPTIONAL(grad_table), HF_OPTIONAL(grad_positives)});

void plan(const SampledSoftmaxLossArgs& args, Call& call);
void plan(const SampledSoftmaxLossBackwardArgs& args, Call& call);

}  // namespace hyperfuse::retrieval
