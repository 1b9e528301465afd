// `post` and its backward for some of a token's columns, which the step fuses too.
#pragma once

#include "core/parts.hpp"
#include "mhc/cpu/streams.hpp"

namespace hyperfuse::mhc::cpu {

void mix_columns(const Machine& machine, const Mix& mix, std::int64_t token, Columns columns,
                 const simd::Targets& x_new);

void run_now(const Machine& machine, const Mix& mix);

// Each slice of each token goes through `take` once, and then `finish` writes the last gradients.
class MixGradients {
 public:
  MixGradients(const Machine& machine, const MixBackward& backward, Slices slices);

  void take(std::int64_t token, std::int64_t slice, Tile grad_x_new) const;
  void finish() const;

 private:
  const Machine& machine_;
  const MixBackward& backward_;
  Slices slices_;
  Parts<float> grad_weights_;
};

}  // namespace hyperfuse::mhc::cpu
