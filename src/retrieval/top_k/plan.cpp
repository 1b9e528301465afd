// Checks and dispatch of `top_k` and `rank`.
#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "retrieval/top_k/arguments.hpp"
#include "retrieval/top_k/params.hpp"

namespace hyperfuse::retrieval {
namespace {

Exclusions exclusions_of(const SearchArgs& args, int queries, Call& call) {
  if (!args.exclude) {
    if (args.exclude_offsets)
      reject("exclude", "a tensor, since there are exclude_offsets", "none");
    return {};
  }
  const Input& given = *args.exclude;
  const Check check("exclude", given, call.device());
  check.dtype({DType::int32, DType::int64});
  const Integers offsets =
      integers_of("exclude_offsets", args.exclude_offsets, call.device(), "[T + 1]", queries + 1);
  if (args.exclude_offsets) {
    check.shape_if(given.sizes.size() == 1, "[total], since there are exclude_offsets");
  } else {
    check.shape_if(given.sizes.size() == 2, "[T, S], or [total] with exclude_offsets");
    check.shape("[T, S]", {queries, given.sizes[1]});
  }
  return {.items = {call.contiguous(given, given.dtype).address, 1, given.dtype == DType::int64},
          .count = element_count(given.sizes),
          .offsets = offsets,
          .per_query = given.sizes.back()};
}

void check_values(const SearchParams& params) {
  for (int query = 0; query < params.queries; ++query) {
    if (const BadValue found = params.exclude.bad_run(query)) reject_value(found);
    const Range64 run = params.exclude.of(query);
    for (std::int64_t entry = run.begin; entry < run.end; ++entry) {
      if (const BadValue found = params.bad_exclusion(entry)) reject_value(found);
    }
  }
}

SearchParams params_of(const SearchArgs& args, Call& call) {
  SearchParams params{embeddings_of(args.query, args.table, call)};
  params.exclude = exclusions_of(args, params.queries, call);
  if (!call.on_gpu()) {
    call.enqueue([params](void* /*stream*/) { check_values(params); });
  } else if (args.query.dtype != args.table.dtype) {
    params.query = {{call.contiguous(args.query, DType::float32), params.width}};
  }
  return params;
}

KernelChoice choose_search_kernel(std::string_view kernel, const SearchParams& params,
                                  BackendLimit limit) {
  if (limit.backend != Backend::sm90) {
    KernelChoice general = choose_general_kernel(kernel, params.result_dtype, limit);
    if (limit.backend == Backend::cuda) general.reason = limit.reason;
    return general;
  }
  const Matrix& table = params.table;
  if (size_of(table.dtype) != 2 || params.width > 256)
    return {Backend::cuda, kernel, "the sm90 kernel needs a 16-bit table, and D up to 256"};
  if (!table.is_aligned_to(kAlignment, 2) || table.stride <= 0 || table.stride > UINT32_MAX ||
      params.items >= kMaxCount)
    return {Backend::cuda, kernel, "TMA needs 16-byte aligned rows, and fewer than 2^30"};
  return {Backend::sm90, kernel};
}

void run(std::string_view kernel, const auto& params, Call& call) {
  if (params.queries == 0) return;
  call.choose(choose_search_kernel(kernel, params, call.limit()));
  dispatch(params, call);
  call.enqueue_gpu_check();
}

}  // namespace

void plan(const TopKArgs& args, Call& call) {
  TopKParams params{params_of(args.search, call)};
  params.k = check_between<1, kMaxTopK>("k", args.k);
  const Shape sizes{params.queries, params.k};
  params.scores = call.output("scores", args.scores, params.result_dtype, "[T, k]", sizes);
  params.rows = call.output("rows", args.rows, DType::int64, "[T, k]", sizes).as<std::int64_t>();
  run("top_k", params, call);
}

void plan(const RankArgs& args, Call& call) {
  RankParams params{params_of(args.search, call)};
  params.targets = integers_of("targets", args.targets, call.device(), "[T]", params.queries);
  params.ranks =
      call.output("ranks", args.ranks, DType::int64, "[T]", {params.queries}).as<std::int64_t>();
  if (!call.on_gpu()) {
    call.enqueue([params](void* /*stream*/) {
      for (int query = 0; query < params.queries; ++query) {
        if (const BadValue found = params.bad_target(query)) reject_value(found);
      }
    });
  }
  run("rank", params, call);
}

}  // namespace hyperfuse::retrieval
