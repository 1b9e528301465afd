// Checked calls of `post` and its backward.
#pragma once

#include "mhc/common/params.hpp"

namespace hyperfuse::mhc {

struct PostParams : ProblemShape {
  InputPtr h, x, post;
  InputPtr comb;  // Null for the identity, which has no gradient.
  OutputPtr x_new = {};

  // The rows of a token's weights that are in memory: `post`, then those of `comb`.
  HF_HOST_DEVICE int weight_rows() const { return comb ? 1 + streams : 1; }

  template <class Stored>
  HF_HOST_DEVICE Stored comb_at(std::int64_t token, int i, int j) const {
    return comb ? comb.as<Stored>()[(token * streams + i) * streams + j]
                : static_cast<Stored>(i == j);
  }
};

struct PostBackwardParams {
  PostParams forward;
  InputPtr grad_x_new;
  OutputPtr grad_h, grad_x, grad_post, grad_comb;
  bool grad_is_wide = false;  // `grad_x_new` holds the coefficient type.
};

HF_DECLARE_BACKENDS(PostParams)
HF_DECLARE_BACKENDS(PostBackwardParams)

}  // namespace hyperfuse::mhc
