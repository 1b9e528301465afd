// Warps mostly keep in step, which hides a missing barrier from the tests and from racecheck. So in
// the build for finding races a warp now and then falls far behind after a barrier.
#pragma once

namespace hyperfuse::ptx {

__device__ __forceinline__ void random_delay() {
#ifdef HYPERFUSE_RACECHECK
  constexpr unsigned kNanoseconds = 4000;  // Several iterations of a mainloop.
  // One time in eight, by a hash of the clock. A branch could split the warp.
  const bool sleeps = static_cast<unsigned>(clock()) * 0x9E3779B9U >> 29 == 0;
  asm volatile("nanosleep.u32 %0;" ::"r"(sleeps ? kNanoseconds : 0) : "memory");
#endif
}

}  // namespace hyperfuse::ptx

#ifdef HYPERFUSE_RACECHECK
#define __syncthreads() (__syncthreads(), ::hyperfuse::ptx::random_delay())
#endif
