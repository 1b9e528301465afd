// The results and the dispatch of `attention`, its backward and `paged_attention`.
#include <functional>

#include "core/check.hpp"
#include "core/layout.hpp"
#include "hstu/backends.hpp"
#include "hstu/gpu/params.hpp"
#include "hstu/plan/attention_inputs.hpp"
#include "hstu/plan/check_values.hpp"
#include "hstu/plan/choose_kernel.hpp"
#include "hstu/plan/outputs.hpp"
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

// Also queues the check of the values.
AttentionParams start(const auto& args, Call& call) {
  const AttentionParams problem = problem_of(args, call);
  call.enqueue(std::bind_front(check_attention_values, problem, call.device()));
  return problem;
}

void run_on_gpu([[maybe_unused]] const AttentionParams& checked, [[maybe_unused]] Call& call) {
  if constexpr (kCudaBuilt) {
    const bool on_sm90 = call.backend() == Backend::sm90;
    if (checked.batch.page_table)
      return (on_sm90 ? sm90::attend_paged : sm80::attend_paged)(checked, call);
    const GpuAttentionParams problem = enqueue_tables(checked, call);
    if (problem.grad_bias.values && !(on_sm90 && stores_grad_bias(problem)))
      sm80::bias_backward(problem, call);
    if (on_sm90) {
      sm90::attend(problem, call);
    } else {
      (problem.is_backward ? sm80::backward : sm80::forward)(problem, call);
    }
    write_relative_gradients(problem, call);
  }
}

void choose_and_dispatch(const AttentionParams& problem, Call& call) {
  call.choose(choose_attention_kernel(problem, call.limit()));
  switch (call.backend()) {
    case Backend::reference:
      return (problem.is_backward ? reference::backward : reference::forward)(problem, call);
    case Backend::avx2:
    case Backend::avx512:
    case Backend::neon:
      if (problem.grad_bias.values) cpu::bias_backward(problem, call);
      return (problem.is_backward ? cpu::backward : cpu::forward)(problem, call);
    case Backend::cuda:
    case Backend::sm90:
      return run_on_gpu(problem, call);
  }
}

void plan_forward(const AttentionArgs& args, AttentionParams problem, Call& call) {
  const Shape sizes = out_shape(args);
  problem.out = contiguous_output("out", args.out, problem.dtype, kOutAxes, sizes, call);
  if (has_no_pairs(problem)) {
    return call.enqueue_zeros(problem.out.first, element_count(sizes), problem.dtype);
  }
  choose_and_dispatch(problem, call);
  if (problem.batch.page_table.append && !call.on_gpu()) reference::append(problem, call);
  if (problem.pages.is_fp8()) enqueue_gpu_check(call);
}

}  // namespace

void plan(const AttentionArgs& args, Call& call) { plan_forward(args, start(args, call), call); }

void plan(const PagedAttentionArgs& args, Call& call) {
  plan_forward(args.attention, start(args, call), call);
}

void plan(const AttentionBackwardArgs& args, Call& call) {
  const AttentionArgs& forward = args.forward;
  AttentionParams problem = start(forward, call);
  Check("grad_out", args.grad_out, call.device())
      .dtype({problem.dtype})
      .shape(kOutAxes, out_shape(forward));
  problem.is_backward = true;
  problem.grad_out = head_rows(args.grad_out, call);

  const auto gradient = [&](std::string_view argument, const Output& member, const Input& of) {
    const OutputRows result = call.output_rows(argument, member, of.dtype, kLikeInput, of.sizes);
    if (has_no_pairs(problem))
      call.enqueue_zeros(result, of.sizes[0], row_size(of.sizes), of.dtype);
    return result;
  };
  problem.grad_q = gradient("grad_q", args.grad_q, forward.q);
  problem.grad_k = gradient("grad_k", args.grad_k, forward.k);
  problem.grad_v = gradient("grad_v", args.grad_v, forward.v);
  const auto if_wanted = [&](std::string_view argument, const std::optional<Output>& member,
                             const std::optional<Input>& of) {
    return optional_gradient(argument, member, of, has_no_pairs(problem), call);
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
  if (!has_no_pairs(problem)) choose_and_dispatch(problem, call);
}

}  // namespace hyperfuse::hstu
