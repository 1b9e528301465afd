// The list of every operator, for the public C++ functions and for the bindings.
#pragma once

#include <cstdint>
#include <string_view>

#include "hstu/admit/arguments.hpp"
#include "hstu/attention/arguments.hpp"
#include "hstu/attention/paged/arguments.hpp"
#include "hstu/cache_rows/arguments.hpp"
#include "hstu/layer/arguments.hpp"
#include "hstu/norm/arguments.hpp"
#include "hstu/time_bias/arguments.hpp"
#include "mhc/broadcast/arguments.hpp"
#include "mhc/post/arguments.hpp"
#include "mhc/pre/arguments.hpp"
#include "mhc/sinkhorn/arguments.hpp"

// Each line gives a namespace, a function and its argument table. A COMPOSITE operator runs others,
// and an INTERNAL one serves only the Python package.
#define HF_FOR_EACH_OPERATOR(PUBLIC, COMPOSITE, INTERNAL)       \
  PUBLIC(mhc, pre, kPre)                                        \
  PUBLIC(mhc, pre_backward, kPreBackward)                       \
  PUBLIC(mhc, head, kHead)                                      \
  PUBLIC(mhc, head_backward, kHeadBackward)                     \
  PUBLIC(mhc, post, kPost)                                      \
  PUBLIC(mhc, post_backward, kPostBackward)                     \
  PUBLIC(mhc, collapse, kCollapse)                              \
  PUBLIC(mhc, collapse_backward, kCollapseBackward)             \
  PUBLIC(mhc, distribute, kDistribute)                          \
  PUBLIC(mhc, distribute_backward, kDistributeBackward)         \
  PUBLIC(mhc, broadcast, kBroadcast)                            \
  PUBLIC(mhc, broadcast_backward, kBroadcastBackward)           \
  PUBLIC(mhc, sinkhorn, kSinkhorn)                              \
  PUBLIC(mhc, sinkhorn_backward, kSinkhornBackward)             \
  PUBLIC(hstu, attention, kAttention)                           \
  PUBLIC(hstu, attention_backward, kAttentionBackward)          \
  PUBLIC(hstu, time_bias, kTimeBias)                            \
  PUBLIC(hstu, time_bias_backward, kTimeBiasBackward)           \
  PUBLIC(hstu, layer_norm, kLayerNorm)                          \
  PUBLIC(hstu, layer_norm_backward, kLayerNormBackward)         \
  PUBLIC(hstu, silu, kSilu)                                     \
  PUBLIC(hstu, silu_backward, kSiluBackward)                    \
  PUBLIC(hstu, gated_norm, kGatedNorm)                          \
  PUBLIC(hstu, gated_norm_backward, kGatedNormBackward)         \
  PUBLIC(hstu, paged_attention, kPagedAttention)                \
  PUBLIC(hstu, time_buckets, kTimeBuckets)                      \
  PUBLIC(hstu, sum_by_bucket, kSumByBucket)                     \
  PUBLIC(hstu, bias_gradient, kBiasGradient)                    \
  COMPOSITE(hstu, layer, kLayer)                                \
  COMPOSITE(hstu, layer_backward, kLayerBackward)               \
  COMPOSITE(hstu, paged_layer, kPagedLayer)                     \
  INTERNAL(mhc, pre_inference, kPreInference)                   \
  INTERNAL(hstu, paged_attention_append, kPagedAttentionAppend) \
  INTERNAL(hstu, cache_rows, kCacheRows)                        \
  INTERNAL(hstu, checksum, kChecksum)                           \
  INTERNAL(hstu, clear_pages, kClearPages)                      \
  INTERNAL(hstu, admit, kAdmit)                                 \
  INTERNAL(hstu, begin_call, kBeginCall)

namespace hyperfuse {

// Calls body<kOperator>() with each argument table.
void for_each_operator(const auto& body) {
#define HF_VISIT(family, function, kOperator) body.template operator()<family::kOperator>();
  HF_FOR_EACH_OPERATOR(HF_VISIT, HF_VISIT, HF_VISIT)
}

// Returns a limit of the kernels, or another number that the Python package needs, by its name.
std::int64_t query(std::string_view name, std::int64_t argument);

}  // namespace hyperfuse
