// What each back end offers to the dispatch. Every call has at least one token.
#pragma once

#include <cstdint>

#include "mhc/problem.hpp"

namespace hyperfuse::mhc {

namespace reference {
void step(const Step<>& step);
void mix(const Mix<>& mix);
}  // namespace reference

namespace cuda {
std::int64_t step_scratch_floats(const Extent& extent);
void step(const Step<>& step, float* scratch, void* stream);
void mix(const Mix<>& mix, void* stream);
}  // namespace cuda

namespace sm90 {
// Where it does not, the `cuda` step is the faster or the only one. Both give the same bits.
bool suits_step(const Extent& extent, int device);
std::int64_t step_scratch_floats(const Extent& extent);
void step(const Step<>& step, float* scratch, void* stream);
}  // namespace sm90

}  // namespace hyperfuse::mhc
