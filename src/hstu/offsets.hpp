#pragma once

#include <cstdint>

#include "hstu/problem.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::hstu {

Integers integers_of(const Input& vector);

// Throws if the offsets fall or leave 0 to `rows`. On the GPU that would synchronise, so it looks
// only if HYPERFUSE_CHECK is set and the stream is not being captured.
void check_offset_values(const Input& seq_offsets, std::int64_t rows, void* stream);

}  // namespace hyperfuse::hstu
