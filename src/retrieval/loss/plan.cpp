// Checks and dispatch of `sampled_softmax_loss` and its backward.
#include "core/outputs.hpp"
#include "retrieval/loss/arguments.hpp"
#include "retrieval/loss/params.hpp"

namespace hyperfuse::retrieval {
namespace {

constexpr std::string_view kSavedAxes = "[saved_size]";

void load_sampled(const std::optional<Input>& sampled, Device device, LossParams& params) {
  params.is_shared = !sampled || sampled->sizes.size() == 1;
  params.negatives = params.items;
  if (!sampled) return;
  const Shape& sizes = sampled->sizes;
  const Check check("sampled", *sampled, device);
  check.dtype({DType::int32, DType::int64})
      .shape_if((sizes.size() == 1 || sizes.size() == 2) && sizes.back() <= kMaxCount,
                "[T, R] or [R] with R at most 2^30");
  if (!params.is_shared) check.shape("[T, R]", {params.queries, sizes[1]});
  params.negatives = static_cast<int>(sizes.back());
  params.sampled = {sampled->data, stride_of(*sampled, sizes.size() - 1),
                    sampled->dtype == DType::int64};
  params.sampled_row_stride = params.is_shared ? 0 : stride_of(*sampled, 0);
}

// A row of weight 0 may hold anything.
void check_values(const LossParams& params) {
  const auto check = [](const BadValue& found) {
    if (found) reject_value(found);
  };
  for (int j = 0; params.is_shared && params.sampled && j < params.negatives; ++j)
    check(params.bad_negative(0, j));
  for (int row = 0; row < params.queries; ++row) {
    const bool is_wide = params.result_dtype == DType::float64;
    if ((is_wide ? params.weight<double>(row) : params.weight<float>(row)) == 0) continue;
    check(params.bad_target(row));
    for (int j = 0; j < params.own_negatives(); ++j) check(params.bad_negative(row, j));
  }
}

LossParams params_of(const SampledSoftmaxLossArgs& args, Call& call) {
  LossParams params{embeddings_of(args.query, args.table, call)};
  const Device device = call.device();
  params.targets = integers_of("targets", args.targets, device, "[T]", params.queries);
  load_sampled(args.sampled, device, params);
  if (args.positives) {
    const Check check("positives", *args.positives, device);
    if (args.positives->dtype != args.table.dtype) check.dtype({args.query.dtype});
    check.shape("[T, D]", args.query.sizes);
    params.positives = {call.rows(*args.positives), args.positives->dtype};
  }
  params.table_ids = integers_of("table_ids", args.table_ids, device, "[V]", params.items);
  if (args.table_ids && !args.positives)
    reject("positives", "a tensor, since there are table_ids", "none");
  if (args.table_ids && args.log_q) reject("log_q", "none, since there are table_ids", "a tensor");
  const auto reals = [&](std::string_view argument, const std::optional<Input>& given,
                         std::string_view axes, int count) -> InputPtr {
    if (!given) return {};
    Check(argument, *given, device).widens_to(params.result_dtype).shape(axes, {count});
    return call.contiguous(*given, params.result_dtype);
  };
  params.weights = reals("weights", args.weights, "[T]", params.queries);
  params.log_q = reals("log_q", args.log_q, "[V]", params.items);
  params.inverse_temperature = Scalar(1 / check_positive("temperature", args.temperature));
  params.eps = check_epsilon("eps", args.eps);
  params.normalize = args.normalize;
  check_range("reduction", static_cast<int>(args.reduction), 0, static_cast<int>(Reduction::sum));
  params.reduction = args.reduction;
  if (!call.on_gpu()) call.enqueue([params](void* /*stream*/) { check_values(params); });
  return params;
}

Shape loss_shape(const LossParams& params) {
  return params.reduction == Reduction::none ? Shape{params.queries} : Shape{};
}

}  // namespace

std::int64_t saved_size(const SampledSoftmaxLossArgs& args) {
  const Input& query = args.query;
  Check("query", query, query.device).shape_if(query.sizes.size() == 2, "[T, D]");
  const bool has_own = args.sampled && args.sampled->sizes.size() == 2;
  constexpr int kSoftmaxValues = sizeof(Softmax<float>) / sizeof(float);
  return query.sizes[0] *
             (query.sizes[1] + (has_own ? args.sampled->sizes[1] : 0) + kSoftmaxValues) +
         1;
}

void plan(const SampledSoftmaxLossArgs& args, Call& call) {
  LossForwardParams params{params_of(args, call)};
  const DType dtype = params.result_dtype;
  const OutputPtr loss = call.output("loss", args.loss, dtype, "of the loss", loss_shape(params));
  params.saved_values = call.output("saved", args.saved, dtype, kSavedAxes, {saved_size(args)});
  if (args.reduction == Reduction::none) {
    params.row_losses = loss;
  } else {
    params.row_losses = call.scratch(params.queries, dtype);
    params.loss = loss;
  }
  choose_and_dispatch(params.is_shared ? "loss_shared" : "loss", params, dtype, call);
  call.enqueue_gpu_check();
}

void plan(const SampledSoftmaxLossBackwardArgs& args, Call& call) {
  const SampledSoftmaxLossArgs& forward = args.forward;
  LossBackwardParams params{params_of(forward, call)};
  const DType dtype = params.result_dtype;
  Check("grad_loss", args.grad_loss, call.device())
      .dtype({dtype})
      .shape("of the loss", loss_shape(params));
  Check("saved", args.saved, call.device()).dtype({dtype}).shape(kSavedAxes, {saved_size(forward)});
  params.grad_loss = call.contiguous(args.grad_loss, dtype);
  params.saved_values = {const_cast<void*>(call.contiguous(args.saved, dtype).address)};
  params.grad_query = call.output("grad_query", args.grad_query, forward.query.dtype, kLikeInput,
                                  forward.query.sizes);
  const bool is_empty = params.queries == 0;
  params.grad_table =
      optional_gradient("grad_table", args.grad_table, forward.table, is_empty, call);
  params.grad_positives =
      optional_gradient("grad_positives", args.grad_positives, forward.positives, false, call);
  if (is_empty) return;
  if (params.grad_table && dtype == DType::float32 && (params.is_shared || !call.on_gpu()))
    params.wide_query = {{call.contiguous(forward.query, dtype), params.width}, dtype};
  choose_and_dispatch(params.is_shared ? "loss_shared_backward" : "loss_backward", params, dtype,
                      call);
}

}  // namespace hyperfuse::retrieval
