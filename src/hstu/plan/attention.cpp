// The results and the dispatch of `attention` and its backward.
#include "core/check.hpp"
#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "hstu/backends.hpp"
#include "hstu/gpu/params.hpp"
#include "hstu/plan/attention_inputs.hpp"
#include "operators.hpp"

namespace hyperfuse::hstu {
namespace {

constexpr std::string_view kOutAxes = "[rows of q, H, Dv]";

Shape out_shape(const AttentionArgs& args) { return with_tail(args.q.sizes, 1, {args.v.sizes[2]}); }

bool has_no_pairs(const AttentionParams& problem) {
  const Batch& batch = problem.batch;
  return problem.heads == 0 || batch.query_rows == 0 || batch.key_rows == 0 ||
         batch.sequences == 0 || batch.longest == 0;
}

[[maybe_unused]] bool suits_sm90(const AttentionParams& problem, const Call& call) {
  return call.backend() == Backend::sm90 && size_of(problem.dtype) == 2;
}

}  // namespace

void plan(const AttentionArgs& args, Call& call) {
  AttentionParams problem = problem_of(args, call);
  const Shape sizes = out_shape(args);
  problem.out = call.output("out", args.out, problem.dtype, kOutAxes, sizes);
  if (has_no_pairs(problem)) {
    return call.enqueue_zeros(problem.out, element_count(sizes), problem.dtype);
  }
  if constexpr (kCudaBuilt) {
    if (call.on_gpu()) {
      return (suits_sm90(problem, call) ? sm90::forward : sm80::forward)(
          plan_relative_tables(problem, call), call);
    }
  }
  (call.is_vectorised(problem.dtype) ? cpu::forward : reference::forward)(problem, call);
}

void plan(const AttentionBackwardArgs& args, Call& call) {
  const AttentionArgs& forward = args.forward;
  AttentionParams problem = problem_of(forward, call);
  Check("grad_out", args.grad_out, call.device())
      .dtype({problem.dtype})
      .shape(kOutAxes, out_shape(forward));
  problem.is_backward = true;
  problem.grad_out = head_rows(args.grad_out, call);

  const auto gradient = [&](std::string_view argument, const Output& member, const Input& of) {
    const OutputPtr result = call.output(argument, member, of.dtype, "of its input", of.sizes);
    if (has_no_pairs(problem)) call.enqueue_zeros(result, element_count(of.sizes), of.dtype);
    return result;
  };
  problem.grad_q = gradient("grad_q", args.grad_q, forward.q);
  problem.grad_k = gradient("grad_k", args.grad_k, forward.k);
  problem.grad_v = gradient("grad_v", args.grad_v, forward.v);
  const auto if_wanted = [&](std::string_view argument, const std::optional<Output>& member,
                             const std::optional<Input>& of) {
    if (member && !of) reject(argument, "none, since the forward has no such input", "a tensor");
    return member && of ? gradient(argument, *member, *of) : OutputPtr{};
  };
  const RelativeBias& relative = forward.relative_bias;
  problem.relative.time.gradient =
      if_wanted("grad_time_weights", args.grad_time_weights, relative.time_weights);
  problem.relative.position.gradient =
      if_wanted("grad_position_weights", args.grad_position_weights, relative.position_weights);
  if (const OutputPtr values = if_wanted("grad_bias", args.grad_bias, forward.bias);
      values && forward.bias) {
    const Shape& sizes = forward.bias->sizes;
    problem.grad_bias = {values, static_cast<int>(sizes[0]), static_cast<int>(sizes[1]), sizes[2]};
  }
  if (has_no_pairs(problem)) return;
  if constexpr (kCudaBuilt) {
    if (call.on_gpu()) {
      const GpuAttentionParams on_gpu = plan_relative_tables(problem, call);
      if (problem.grad_bias.values) sm80::bias_backward(on_gpu, call);
      (suits_sm90(problem, call) ? sm90::backward : sm80::backward)(on_gpu, call);
      return write_relative_gradients(on_gpu, call);
    }
  }
  if (!call.is_vectorised(problem.dtype)) return reference::backward(problem, call);
  if (problem.grad_bias.values) cpu::bias_backward(problem, call);
  cpu::backward(problem, call);
}

}  // namespace hyperfuse::hstu
