// Every operator's plan (see core/call.hpp), for the public C++ functions and for the bindings.
#pragma once

#include "core/call.hpp"
#include "hyperfuse/hstu.hpp"
#include "hyperfuse/hstu_layer.hpp"
#include "hyperfuse/mhc.hpp"

// X(namespace, function, argument struct)
#define HF_FOR_EACH_OPERATOR(X)                       \
  X(mhc, pre, PreArgs)                                \
  X(mhc, pre_backward, PreBackwardArgs)               \
  X(mhc, head, HeadArgs)                              \
  X(mhc, head_backward, HeadBackwardArgs)             \
  X(mhc, post, PostArgs)                              \
  X(mhc, post_backward, PostBackwardArgs)             \
  X(mhc, collapse, CollapseArgs)                      \
  X(mhc, collapse_backward, CollapseBackwardArgs)     \
  X(mhc, distribute, DistributeArgs)                  \
  X(mhc, distribute_backward, DistributeBackwardArgs) \
  X(mhc, broadcast, BroadcastArgs)                    \
  X(mhc, broadcast_backward, BroadcastBackwardArgs)   \
  X(mhc, sinkhorn, SinkhornArgs)                      \
  X(mhc, sinkhorn_backward, SinkhornBackwardArgs)     \
  X(hstu, attention, AttentionArgs)                   \
  X(hstu, attention_backward, AttentionBackwardArgs)  \
  X(hstu, paged_attention, PagedAttentionArgs)        \
  X(hstu, time_bias, TimeBiasArgs)                    \
  X(hstu, time_bias_backward, TimeBiasBackwardArgs)   \
  X(hstu, time_buckets, TimeBucketsArgs)              \
  X(hstu, sum_by_bucket, SumByBucketArgs)             \
  X(hstu, layer_norm, LayerNormArgs)                  \
  X(hstu, layer_norm_backward, LayerNormBackwardArgs) \
  X(hstu, silu, SiluArgs)                             \
  X(hstu, silu_backward, SiluBackwardArgs)            \
  X(hstu, gated_norm, GatedNormArgs)                  \
  X(hstu, gated_norm_backward, GatedNormBackwardArgs) \
  X(hstu, bias_gradient, BiasGradientArgs)

#define HF_DECLARE_PLAN(family, function, Args) \
  namespace hyperfuse::family {                 \
  void plan(const Args& args, Call& call);      \
  }

HF_FOR_EACH_OPERATOR(HF_DECLARE_PLAN)
