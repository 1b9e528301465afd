// The list of every operator, for the public C++ functions and for the bindings.
#pragma once

#include <cstdint>
#include <string_view>

#include "hstu/admit/arguments.hpp"
#include "hstu/cache_rows/arguments.hpp"
#include "hstu/encode_positions/arguments.hpp"
#include "hstu/layer/arguments.hpp"
#include "hstu/stack/arguments.hpp"
#include "hstu/target_rows/arguments.hpp"
#include "hstu/time_bias/arguments.hpp"
#include "jagged/concat/arguments.hpp"
#include "jagged/lengths_to_offsets/arguments.hpp"
#include "jagged/padded/arguments.hpp"
#include "mhc/broadcast/arguments.hpp"
#include "mhc/logits/arguments.hpp"
#include "mhc/post/arguments.hpp"
#include "mhc/pre/arguments.hpp"
#include "mhc/sinkhorn/arguments.hpp"
#include "retrieval/loss/arguments.hpp"
#include "retrieval/top_k/arguments.hpp"

#define HF_BOTH_WAYS(KIND, family, function, kOperator) \
  KIND(family, function, kOperator) KIND(family, function##_backward, kOperator##Backward)

// Each line gives a namespace, a function and its argument table. A COMPOSITE operator runs others,
// and an INTERNAL one serves only the Python package.
#define HF_FOR_EACH_OPERATOR(PUBLIC, COMPOSITE, INTERNAL)        \
  HF_BOTH_WAYS(PUBLIC, mhc, pre, kPre)                           \
  HF_BOTH_WAYS(PUBLIC, mhc, head, kHead)                         \
  HF_BOTH_WAYS(PUBLIC, mhc, logits, kLogits)                     \
  HF_BOTH_WAYS(PUBLIC, mhc, post, kPost)                         \
  HF_BOTH_WAYS(PUBLIC, mhc, collapse, kCollapse)                 \
  HF_BOTH_WAYS(PUBLIC, mhc, distribute, kDistribute)             \
  HF_BOTH_WAYS(PUBLIC, mhc, broadcast, kBroadcast)               \
  HF_BOTH_WAYS(PUBLIC, mhc, sinkhorn, kSinkhorn)                 \
  HF_BOTH_WAYS(PUBLIC, hstu, attention, kAttention)              \
  HF_BOTH_WAYS(PUBLIC, hstu, time_bias, kTimeBias)               \
  HF_BOTH_WAYS(PUBLIC, hstu, layer_norm, kLayerNorm)             \
  HF_BOTH_WAYS(PUBLIC, hstu, silu, kSilu)                        \
  HF_BOTH_WAYS(PUBLIC, hstu, gated_norm, kGatedNorm)             \
  HF_BOTH_WAYS(PUBLIC, hstu, swish_layer_norm, kSwishLayerNorm)  \
  HF_BOTH_WAYS(PUBLIC, hstu, encode_positions, kEncodePositions) \
  PUBLIC(hstu, paged_attention, kPagedAttention)                 \
  PUBLIC(hstu, time_buckets, kTimeBuckets)                       \
  PUBLIC(hstu, sum_by_bucket, kSumByBucket)                      \
  PUBLIC(hstu, bias_gradient, kBiasGradient)                     \
  HF_BOTH_WAYS(COMPOSITE, hstu, layer, kLayer)                   \
  HF_BOTH_WAYS(COMPOSITE, hstu, stack, kStack)                   \
  COMPOSITE(hstu, paged_layer, kPagedLayer)                      \
  PUBLIC(jagged, lengths_to_offsets, kLengthsToOffsets)          \
  PUBLIC(jagged, to_padded, kToPadded)                           \
  PUBLIC(jagged, from_padded, kFromPadded)                       \
  PUBLIC(jagged, concat, kConcat)                                \
  PUBLIC(jagged, split, kSplit)                                  \
  HF_BOTH_WAYS(PUBLIC, retrieval, sampled_softmax_loss, kLoss)   \
  PUBLIC(retrieval, top_k, kTopK)                                \
  PUBLIC(retrieval, rank, kRank)                                 \
  INTERNAL(mhc, pre_inference, kPreInference)                    \
  HF_BOTH_WAYS(INTERNAL, mhc, head_norm, kHeadNorm)              \
  HF_BOTH_WAYS(INTERNAL, mhc, collapse_norm, kCollapseNorm)      \
  INTERNAL(hstu, paged_attention_append, kPagedAttentionAppend)  \
  INTERNAL(hstu, residual_layer, kResidualLayer)                 \
  INTERNAL(hstu, target_rows, kTargetRows)                       \
  HF_BOTH_WAYS(INTERNAL, hstu, target_layer, kTargetLayer)       \
  INTERNAL(hstu, cache_rows, kCacheRows)                         \
  INTERNAL(hstu, checksum, kChecksum)                            \
  INTERNAL(hstu, clear_pages, kClearPages)                       \
  INTERNAL(hstu, copy_pages, kCopyPages)                         \
  INTERNAL(hstu, admit, kAdmit)                                  \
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
