// `post` and its backward on a tile of one token's columns. `pre` fuses them too.
#pragma once

#include "core/parts.hpp"
#include "mhc/common/cpu.hpp"
#include "mhc/post/params.hpp"

namespace hyperfuse::mhc::cpu {

void post_columns(const Machine& machine, const PostParams& params, std::int64_t token,
                  Columns columns, const simd::Targets& x_new);

void run_now(const Machine& machine, const PostParams& params);

// Call `take` once for each column tile of each token, and then `finish`.
class PostGradients {
 public:
  PostGradients(const Machine& machine, const PostBackwardParams& backward, ColumnTiles tiles);

  void take(std::int64_t token, std::int64_t tile, Tile grad_x_new) const;
  void finish() const;

 private:
  const Machine& machine_;
  const PostBackwardParams& backward_;
  ColumnTiles tiles_;
  Parts<float> grad_weights_;
};

}  // namespace hyperfuse::mhc::cpu
