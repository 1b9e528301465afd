// The checks of `paged_attention`'s own arguments.
#include <bit>

#include "core/check.hpp"
#include "core/layout.hpp"
#include "hstu/attention/plan/attention_inputs.hpp"

namespace hyperfuse::hstu {
namespace {

void expect_none(std::string_view argument, bool is_given, std::string_view expected) {
  if (is_given) reject(argument, expected, "a tensor");
}

// As a call on the new rows alone.
AttentionArgs new_rows_of(AttentionArgs args) {
  constexpr std::string_view kNone = "none with pages";
  expect_none("seq_offsets", !args.seq_offsets.sizes.empty(), kNone);
  expect_none("seq_lengths", args.seq_lengths.has_value(), kNone);
  expect_none("q_lengths", args.q_lengths.has_value(), kNone);
  expect_none("bias", args.bias.has_value(), kNone);
  expect_none("mask", args.mask.has_value(), kNone);
  if (!args.q_offsets) reject("q_offsets", "a tensor", "none");
  args.seq_offsets = *args.q_offsets;
  args.q_offsets.reset();
  return args;
}

// Its shape has been checked. An axis of size 1 gets stride 0, which suits any alignment.
Pages pages_of(std::string_view argument, const Output& given, bool append) {
  const auto stride = [&](std::size_t axis) -> std::int64_t {
    if (axis >= given.sizes.size() || given.sizes[axis] <= 1) return 0;
    if (append && stride_of(given, axis) == 0 && element_count(given.sizes) > 0) {
      reject(argument, "memory of its own for each value, to append",
             "strides " + to_string(given.strides));
    }
    return stride_of(given, axis);
  };
  return {given.data, stride(0), stride(1), stride(2), given.sizes.back() > 1 ? stride(3) : 1};
}

void add_scales(Pages& pages, std::string_view argument, const std::optional<Input>& scales,
                const Output& of) {
  if (!scales) return;
  expect_none(argument, of.dtype != DType::float8_e4m3fn,
              "none, since the pages are not float8_e4m3fn");
  Check(argument, *scales, of.device).dtype({DType::float32}).shape("[Hk]", {of.sizes[2]});
  pages.scales = static_cast<const float*>(scales->data);
  pages.scale_stride = stride_of(*scales, 0);
}

PagedKv paged_kv_of(const PagedAttentionArgs& args, const AttentionParams& problem, Device device) {
  const Input k_pages = readable(args.k_pages);
  const Shape& sizes = k_pages.sizes;
  const Check check("k_pages", k_pages, device);
  check.dtype({problem.dtype, DType::float8_e4m3fn})
      .shape_if(sizes.size() == 4 && sizes[0] <= kMaxCount && sizes[1] >= kMinPageSize &&
                    sizes[1] <= kMaxPageSize &&
                    std::has_single_bit(static_cast<unsigned>(sizes[1])),
                "[pages, page_size, Hk, Dqk] with at most 2^30 pages of 16, 32, 64, 128 or 256");
  check.shape("[pages, page_size, Hk, Dqk]",
              with_tail(sizes, 2, {problem.kv_heads, problem.qk_size}));
  Check("v_pages", readable(args.v_pages), device)
      .dtype({k_pages.dtype})
      .shape("[pages, page_size, Hk, Dv]", with_tail(sizes, 1, {problem.v_size}));
  PagedKv pages{.dtype = k_pages.dtype,
                .k = pages_of("k_pages", args.k_pages, args.append),
                .v = pages_of("v_pages", args.v_pages, args.append),
                .saturate = args.saturate};
  add_scales(pages.k, "k_scale", args.k_scale, args.k_pages);
  add_scales(pages.v, "v_scale", args.v_scale, args.v_pages);

  if (!args.attention.relative_bias.time_weights) {
    expect_none("timestamp_pages", args.timestamp_pages.has_value(),
                "none, since there are no time_weights");
    return pages;
  }
  if (!args.timestamp_pages)
    reject("timestamp_pages", "a tensor, since there are time_weights", "none");
  Check("timestamp_pages", readable(*args.timestamp_pages), device)
      .dtype({DType::int64})
      .shape("[pages, page_size]", with_tail(sizes, 2, {}));
  pages.timestamps = pages_of("timestamp_pages", *args.timestamp_pages, args.append);
  return pages;
}

void check_layout_of_table(const PagedAttentionArgs& args) {
  if (!args.page_offsets) {
    expect_none("last_page_lengths", args.last_page_lengths.has_value(),
                "none, since there are no page_offsets");
    if (!args.cached_lengths) reject("cached_lengths", "a tensor", "none");
    return;
  }
  expect_none("cached_lengths", args.cached_lengths.has_value(),
              "none, since there are page_offsets");
  if (!args.last_page_lengths)
    reject("last_page_lengths", "a tensor, since there are page_offsets", "none");
  if (args.append) reject("append", "false, since there are page_offsets", "true");
  if (!args.target_aware) reject("target_aware", "true, since there are page_offsets", "false");
}

PageTable page_table_of(const PagedAttentionArgs& args, const Batch& batch, Device device) {
  check_layout_of_table(args);
  const Input& table = args.page_table;
  const Check check("page_table", table, device);
  check.dtype({DType::int32, DType::int64});
  if (args.page_offsets) {
    check.shape_if(table.sizes.size() == 1, "[the pages of all sequences]");
  } else {
    check.shape_if(table.sizes.size() == 2 && table.sizes[0] == batch.sequences,
                   "[B, pages of a sequence] with B = " + std::to_string(batch.sequences));
  }
  const int count = batch.sequences;
  return {
      .log2_page_size = std::countr_zero(static_cast<unsigned>(args.k_pages.sizes[1])),
      .pages = static_cast<int>(args.k_pages.sizes[0]),
      .entries = {table.data, stride_of(table, table.sizes.size() - 1),
                  table.dtype == DType::int64},
      .sequence_stride = args.page_offsets ? 0 : stride_of(table, 0),
      .width = table.sizes.back(),
      .cached_lengths = integers_of("cached_lengths", args.cached_lengths, device, "[B]", count),
      .offsets = integers_of("page_offsets", args.page_offsets, device, "[B + 1]", count + 1),
      .last_page_lengths =
          integers_of("last_page_lengths", args.last_page_lengths, device, "[B]", count),
      .num_targets = batch.num_targets,
      .append = args.append};
}

}  // namespace

AttentionParams problem_of(const PagedAttentionArgs& args, Call& call) {
  AttentionParams problem = problem_of(new_rows_of(args.attention), call, true);
  problem.pages = paged_kv_of(args, problem, call.device());
  problem.batch.page_table = page_table_of(args, problem.batch, call.device());
  if (!args.target_aware) problem.batch.num_targets = {};
  return problem;
}

}  // namespace hyperfuse::hstu
