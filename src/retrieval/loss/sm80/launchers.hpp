// The steps of the loss on a GPU that have their own files.
#pragma once

#include "retrieval/loss/params.hpp"

namespace hyperfuse::retrieval::sm80 {

// Leaves in `saved` each row's maximum, its sum in place of the factor, and in place of its
// direction the negatives' rows, each times its scale and its term of the softmax.
void attend_shared_negatives(const LossForwardParams& params, Call& call);

// The terms of the table's gradient, in the order in which they are summed.
struct Terms {
  std::int64_t count = 0;
  std::uint32_t* items = nullptr;  // The row of the table that each belongs to, or V for none.
  Term* values = nullptr;
  float* shared_sums = nullptr;  // [parts, R, D]
};

// Sums the gradients of the shared negatives' unit vectors. Unless that happens in place, it lists
// each sum as a term, from number T on.
void sum_shared_negatives(const LossBackwardParams& params, const Terms& terms, Call& call);

// Writes the table's gradient. It reorders the terms.
void sum_terms(const LossBackwardParams& params, const Terms& terms, Call& call);

}  // namespace hyperfuse::retrieval::sm80
