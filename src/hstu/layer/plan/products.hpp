// The matrix products that are ours and not the framework's, and when each is the faster.
#pragma once

#include <optional>

#include "core/runner.hpp"
#include "hstu/layer/params.hpp"

namespace hyperfuse::hstu {

// out = x weight^T + bias + residual. The results are contiguous.
struct Linear {
  Input x, weight;
  std::optional<Input> bias = std::nullopt;
  Input out = {};  // Beside `activated`, Hopper's kernel lets it have only the first columns.
  std::optional<Input> activated = std::nullopt;  // The SiLU of the result's last columns.
  std::optional<Input> residual = std::nullopt;   // Only in Hopper's kernel.
};

// The gradients of that weight and bias.
struct LinearGradients {
  Input x, grad;
  Input of_weight;
  std::optional<Input> of_bias;
};

// In tf32, for any shape.
void run_small(const Linear& linear, const Runner& runner);
void run_small(const LinearGradients& gradients, const Runner& runner);

// Whether Hopper's kernel can take it, and fills the card. It ignores the results.
bool suits_hopper(const Linear& linear);
bool suits_hopper(const LinearGradients& gradients);

void run_on_hopper(const Linear& linear, const Runner& runner);
void run_on_hopper(const LinearGradients& gradients, const Runner& runner);

}  // namespace hyperfuse::hstu
