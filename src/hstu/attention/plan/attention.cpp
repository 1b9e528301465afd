// The results and the dispatch of `attention`, its backward and `paged_attention`.
#include <functional>

#include "core/outputs.hpp"
#include "hstu/attention/gpu/params.hpp"
#include "hstu/attention/paged/arguments.hpp"
#include "hstu/attention/plan/attention_inputs.hpp"
#include "hstu/attention/plan/choose_kernel.hpp"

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

#if HYPERFUSE_SM90
void run_on_sm90(Kernel kernel, const GpuAttentionParams& problem, Call& call) {
  if (kernel == Kernel::dense_tma) return sm90::attend_with_dense_bias(problem, call);
  if (kernel == Kernel::head_groups) return sm90::run_mainloop_in_head_groups(problem, call);
  if (kernel == Kernel::dense_bias) return sm90::run_mainloop<BiasMode::dense>(problem, call);
  if (kernel == Kernel::no_bias) return sm90::run_mainloop<BiasMode::none>(problem, call);
  sm90::run_mainloop<BiasMode::relative>(problem, call);
}
#endif

#if HYPERFUSE_CUDA
void run_on_sm80(Kernel kernel, const GpuAttentionParams& problem, Call& call) {
  if (problem.dtype == DType::float32) return sm80::attend_in_fp32(problem, call);
  (kernel == Kernel::long_sequences ? sm80::attend_long : sm80::attend_general)(problem, call);
}

void run_on_gpu(const AttentionKernel& chosen, const AttentionParams& checked, Call& call) {
#if HYPERFUSE_SM90
  const bool on_sm90 = chosen.backend == Backend::sm90;
  if (on_sm90 && chosen.id == Kernel::paged) return sm90::attend_paged(checked, call);
  if (on_sm90 && chosen.id == Kernel::tf32) return sm90::attend_in_tf32(checked, call);
  const auto run_mainloop = on_sm90 ? run_on_sm90 : run_on_sm80;
#else
  const auto run_mainloop = run_on_sm80;
#endif
  if (chosen.id == Kernel::paged) return sm80::attend_paged(checked, call);
  if (chosen.id == Kernel::tf32) return sm80::attend_in_tf32(checked, call);
  GpuAttentionParams problem = enqueue_tables(checked, call);
  if (chosen.longest_short > 0)
    problem.short_sequences = {chosen.longest_short, call.scratch<ShortSequences::State>(1)};
  if (problem.grad_bias.values && (chosen.id != Kernel::dense_tma || !stores_grad_bias(problem)))
    sm80::bias_backward(problem, call);
  run_mainloop(chosen.id, problem, call);
  write_relative_gradients(problem, call);
}
#endif

void choose_and_dispatch(const AttentionParams& problem, Call& call) {
  const AttentionKernel chosen = choose_attention_kernel(problem, call.limit());
  call.choose(chosen);
#if HYPERFUSE_CUDA
  if (call.on_gpu()) return run_on_gpu(chosen, problem, call);
#endif
  if (chosen.backend == Backend::reference)
    return (problem.is_backward ? reference::backward : reference::forward)(problem, call);
  if (problem.grad_bias.values) cpu::bias_backward(problem, call);
  (problem.is_backward ? cpu::backward : cpu::forward)(problem, call);
}

void plan_forward(const AttentionArgs& args, AttentionParams problem, Call& call) {
  const Shape sizes = out_shape(args);
  problem.out = contiguous_output("out", args.out, problem.dtype, kOutAxes, sizes, call);
  if (has_no_pairs(problem)) {
    return call.enqueue_zeros(problem.out.first, element_count(sizes), problem.dtype);
  }
  choose_and_dispatch(problem, call);
  if (problem.batch.page_table.append && !call.on_gpu()) reference::append(problem, call);
  if (problem.pages.is_fp8()) call.enqueue_gpu_check();
}

AttentionParams start_backward(const AttentionBackwardArgs& args, Call& call) {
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
  return problem;
}

}  // namespace

void plan(const AttentionArgs& args, Call& call) { plan_forward(args, start(args, call), call); }

std::atomic<std::int64_t>& appending_calls() {
  static std::atomic<std::int64_t> count = 0;
  return count;
}

void plan(const PagedAttentionArgs& args, Call& call) {
  if (args.append) call.enqueue([](void* /*stream*/) { ++appending_calls(); });
  plan_forward(args.attention, start(args, call), call);
}

void plan(const AttentionBackwardArgs& args, Call& call) {
  const AttentionParams problem = start_backward(args, call);
  if (!has_no_pairs(problem)) choose_and_dispatch(problem, call);
}

bool SiluAttentionBackwardArgs::is_supported() const {
  const auto has_aligned_heads = [](const auto& rows) {
    constexpr int kUnit = kAlignment / 2;
    return is_aligned(rows.data) && stride_of(rows, 0) % kUnit == 0 && rows.sizes[2] % kUnit == 0 &&
           stride_of(rows, 1) == rows.sizes[2] && stride_of(rows, 2) == 1;
  };
  return q.device.kind == DeviceKind::cuda && size_of(q.dtype) == 2 && has_aligned_heads(q) &&
         has_aligned_heads(k) && has_aligned_heads(v) && has_aligned_heads(attention.grad_q) &&
         has_aligned_heads(attention.grad_k) && has_aligned_heads(attention.grad_v);
}

void plan(const SiluAttentionBackwardArgs& args, Call& call) {
  AttentionParams problem = start_backward(args.attention, call);
  problem.q_before_silu = {{args.q.data}, stride_of(args.q, 0)};
  problem.k_before_silu = {{args.k.data}, stride_of(args.k, 0)};
  problem.v_before_silu = {{args.v.data}, stride_of(args.v, 0)};
  if (!has_no_pairs(problem)) choose_and_dispatch(problem, call);
}

}  // namespace hyperfuse::hstu
