#pragma once

#include "hstu/gpu/mainloop.hpp"

namespace hyperfuse::hstu::sm90 {

// Each kind has kernels of its own, so that no call pays for what it does not use, and a file of
// its own, so that they compile side by side.
template <Extras kExtras>
struct Sweeps {
  static void forward(const Attention& problem, Call& call);
  static void backward(const Attention& problem, Call& call);
};

}  // namespace hyperfuse::hstu::sm90
