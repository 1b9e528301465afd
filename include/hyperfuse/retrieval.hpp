// Training against a table of items, and searching it. docs/retrieval.md has the formulas.
//
// Every function throws std::invalid_argument for a wrong argument before it writes anything.
// `workspace_bytes` and `choose_kernel` run nothing, and read only the inputs' descriptions.
//
// `query` and `table` have one floating-point type, or a 16-bit `query` meets a float32 `table`.
// Rows of the table and ids are int32 or int64. Losses and scores are float32, but float64 for
// float64 inputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hyperfuse/backend.hpp"
#include "hyperfuse/context.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::retrieval {

inline constexpr int kMaxWidth = 1024;  // D
inline constexpr int kMaxTopK = 4096;

enum class Reduction : std::uint8_t { none, mean, sum };

struct SampledSoftmaxLossArgs {
  Input query = {};    // [T, D]
  Input table = {};    // [V, D]
  Input targets = {};  // [T]
  // [T, R], or [R] for all rows alike. By default every row of the table is a negative.
  std::optional<Input> sampled = std::nullopt;
  std::optional<Input> weights = std::nullopt;    // [T]
  std::optional<Input> positives = std::nullopt;  // [T, D], of the query's or the table's type
  std::optional<Input> table_ids = std::nullopt;  // [V]; it needs `positives`
  std::optional<Input> log_q = std::nullopt;      // [V]; not with `table_ids`
  double temperature = 1;
  bool normalize = false;
  double eps = 1e-6;
  Reduction reduction = Reduction::mean;
  Output loss = {};   // [], or [T] without a reduction
  Output saved = {};  // [saved_size(args)], of the loss's type, for the backward
};

struct SampledSoftmaxLossBackwardArgs {
  SampledSoftmaxLossArgs forward = {};  // Its outputs are not used.
  Input grad_loss = {};
  Input saved = {};
  Output grad_query = {};
  // Each is computed if it is present.
  std::optional<Output> grad_table = std::nullopt, grad_positives = std::nullopt;
};

// What both searches take. They order the rows of the table by falling `query . row`, and rows with
// equal scores by their number. A row with a NaN score has no place.
struct SearchArgs {
  Input query = {};  // [T, D]
  Input table = {};  // [V, D]
  // The rows to leave out, with -1 for none: [T, S], or flat with `exclude_offsets` [T + 1].
  std::optional<Input> exclude = std::nullopt, exclude_offsets = std::nullopt;
};

struct TopKArgs {
  SearchArgs search = {};
  std::int64_t k = 0;
  Output scores = {};  // [T, k]; -inf once no row is left
  Output rows = {};    // [T, k], int64; -1 once no row is left
};

struct RankArgs {
  SearchArgs search = {};
  Input targets = {};  // [T]
  Output ranks = {};   // [T], int64, from 1; V + 1 for a target that has no place
};

void sampled_softmax_loss(const SampledSoftmaxLossArgs& args, const Context& context);
std::size_t workspace_bytes(const SampledSoftmaxLossArgs& args);
KernelChoice choose_kernel(const SampledSoftmaxLossArgs& args);
std::int64_t saved_size(const SampledSoftmaxLossArgs& args);

void sampled_softmax_loss_backward(const SampledSoftmaxLossBackwardArgs& args,
                                   const Context& context);
std::size_t workspace_bytes(const SampledSoftmaxLossBackwardArgs& args);
KernelChoice choose_kernel(const SampledSoftmaxLossBackwardArgs& args);

void top_k(const TopKArgs& args, const Context& context);
std::size_t workspace_bytes(const TopKArgs& args);
KernelChoice choose_kernel(const TopKArgs& args);

void rank(const RankArgs& args, const Context& context);
std::size_t workspace_bytes(const RankArgs& args);
KernelChoice choose_kernel(const RankArgs& args);

}  // namespace hyperfuse::retrieval
