// The argument tables of a stack of layers.
#pragma once

#include "hstu/layer/arguments.hpp"

namespace hyperfuse::hstu {

inline constexpr std::tuple kStackSaved{
    optional_tensor("saved_inputs", HF_MEMBER(inputs)),
    optional_tensor("saved_attended", HF_MEMBER(layers.attended)),
    optional_tensor("saved_normed", HF_MEMBER(layers.normed)),
    optional_tensor("saved_uvqk", HF_MEMBER(layers.uvqk)),
    optional_tensor("saved_activated", HF_MEMBER(layers.activated)),
    optional_tensor("saved_gated", HF_MEMBER(layers.gated))};

inline constexpr auto kStack = make_operator<StackArgs>(
    "hstu_stack", std::tuple{HF_SETTING(has_backward), Group{HF_MEMBER(layers), kLayerArguments}},
    std::tuple{HF_TENSOR(layers.x_new), HF_TENSOR(layers.next_update), kStackSaved});

inline constexpr auto kStackBackward =
    make_operator<StackBackwardArgs>("hstu_stack_backward",
                                     std::tuple{Tensor{"saved_inputs", HF_MEMBER(inputs)},
                                                Group{HF_MEMBER(layers), kLayerBackward.arguments}},
                                     std::tuple{Group{HF_MEMBER(layers), kLayerGradients}});

Results run(const StackArgs& args, const Runner& runner);
Results run(const StackBackwardArgs& args, const Runner& runner);

}  // namespace hyperfuse::hstu
