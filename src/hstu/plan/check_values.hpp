// Checks of offsets, counts and timestamps. Each throws for the first bad value, if
// `may_check_values`.
#pragma once

#include "hstu/cache_params.hpp"
#include "hstu/params.hpp"

namespace hyperfuse::hstu {

void check_attention_values(const AttentionParams& problem, Device device, void* stream);
void check_cache_values(CacheRowsParams problem, Device device, void* stream);

// With HYPERFUSE_CHECK, waits for what only the queued kernels can find.
void enqueue_gpu_check(Call& call);

}  // namespace hyperfuse::hstu
