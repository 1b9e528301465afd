#include <string>

#include "torch_call.hpp"

namespace hyperfuse::binding {
namespace {

hstu::AttentionArgs attention_args(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const MaybeTensor& bias, const MaybeTensor& time_weights,
                                   const MaybeTensor& position_weights, const Tensor& seq_offsets,
                                   const MaybeTensor& q_offsets, const MaybeTensor& seq_lengths,
                                   const MaybeTensor& num_targets, const MaybeTensor& mask,
                                   const MaybeTensor& scale_tensor, const MaybeTensor& timestamps,
                                   const MaybeTensor& query_timestamps, std::int64_t max_seq_len,
                                   double alpha, std::optional<double> scale, bool causal,
                                   std::int64_t max_attn_len, std::int64_t min_full_attn_seq_len,
                                   std::int64_t contextual_seq_len, double bucket_divisor) {
  return {.q = input("q", q),
          .k = input("k", k),
          .v = input("v", v),
          .seq_offsets = input("seq_offsets", seq_offsets),
          .max_seq_len = max_seq_len,
          .alpha = alpha,
          .scale = scale,
          .causal = causal,
          .scale_tensor = input("scale", scale_tensor),
          .num_targets = input("num_targets", num_targets),
          .max_attn_len = max_attn_len,
          .min_full_attn_seq_len = min_full_attn_seq_len,
          .contextual_seq_len = contextual_seq_len,
          .q_offsets = input("q_offsets", q_offsets),
          .seq_lengths = input("seq_lengths", seq_lengths),
          .bias = input("bias", bias),
          .mask = input("mask", mask),
          .relative_bias = {.time_weights = input("time_weights", time_weights),
                            .timestamps = input("timestamps", timestamps),
                            .query_timestamps = input("query_timestamps", query_timestamps),
                            .position_weights = input("position_weights", position_weights),
                            .bucket_divisor = bucket_divisor}};
}

// The operators' parameters end with those of `attention_args`, which this gives as `Forward`.
template <class Function>
struct AttentionOperators;

template <class... Forward>
struct AttentionOperators<hstu::AttentionArgs(Forward...)> {
  static Tensor forward(Forward... inputs) {
    const hstu::AttentionArgs args = attention_args(inputs...);
    return run(args, args.out);
  }

  // The gradients of the forward's first six tensors.
  static std::tuple<Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor, MaybeTensor> backward(
      const Tensor& grad_out, bool wants_bias, bool wants_time, bool wants_position,
      Forward... inputs) {
    hstu::AttentionBackwardArgs args{.forward = attention_args(inputs...),
                                     .grad_out = input("grad_out", grad_out)};
    if (wants_bias) args.grad_bias.emplace();
    if (wants_time) args.grad_time_weights.emplace();
    if (wants_position) args.grad_position_weights.emplace();
    const TorchCall call(args);
    return std::tuple_cat(call.results(args.grad_q, args.grad_k, args.grad_v),
                          std::tuple{call.result(member_of(args.grad_bias)),
                                     call.result(member_of(args.grad_time_weights)),
                                     call.result(member_of(args.grad_position_weights))});
  }
};

using Attention = AttentionOperators<decltype(attention_args)>;

void implement(Library& library) {
  library.impl("hstu_attention", TORCH_BOX(&Attention::forward));
  library.impl("hstu_attention_backward", TORCH_BOX(&Attention::backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hyperfuse, library) {
  const auto define = [&](const std::string& schema) { library.def(schema.c_str()); };
  const std::string attention =
      "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? time_weights, Tensor? position_weights, "
      "Tensor seq_offsets, Tensor? q_offsets, Tensor? seq_lengths, Tensor? num_targets, "
      "Tensor? mask, Tensor? scale_tensor, Tensor? timestamps, Tensor? query_timestamps, "
      "SymInt max_seq_len, float alpha, float? scale, bool causal, SymInt max_attn_len, "
      "SymInt min_full_attn_seq_len, SymInt contextual_seq_len, float bucket_divisor) -> ";
  define("hstu_attention(" + attention + "Tensor");
  define(
      "hstu_attention_backward(Tensor grad_out, bool wants_bias, bool wants_time, bool "
      "wants_position, " +
      attention + "(Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CUDA, library) { implement(library); }

}  // namespace hyperfuse::binding
