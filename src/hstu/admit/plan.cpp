// Checks and dispatch of the operators in arguments.hpp.
#include <algorithm>
#include <bit>

#include "core/check.hpp"
#include "core/layout.hpp"
#include "hstu/admit/arguments.hpp"
#include "hstu/admit/params.hpp"

namespace hyperfuse::hstu {
namespace {

void begin(Device device, std::string_view kernel, Call& call) {
  call.run_on(device);
  call.choose({.backend = call.on_gpu() ? Backend::cuda : Backend::reference, .kernel = kernel});
}

void enqueue_checksum(const std::vector<Memory>& weights, std::int64_t seed, std::int64_t* parts,
                      Call& call) {
  std::vector<Bytes> tensors;
  tensors.reserve(weights.size());
  for (const Memory& weight : weights) {
    if (weight.device == call.device() && weight.data != nullptr)
      tensors.push_back({weight.data, weight.bytes});
  }
  if (!call.on_gpu()) return reference::checksum(tensors, seed, parts, call);
  if constexpr (kCudaBuilt) sm80::checksum(tensors, seed, parts, call);
}

void dispatch(const auto& problem, Call& call) {
  if (!call.on_gpu()) return reference::run(problem, call);
  if constexpr (kCudaBuilt) sm80::run(problem, call);
}

std::vector<Bytes> first_pages_of(const std::vector<Memory>& pools, Device device) {
  std::vector<Bytes> first_pages;
  for (const Memory& pool : pools) {
    if (pool.device != device || pool.rows != pools[0].rows || pool.rows == 0 ||
        pool.bytes / pool.rows % 8 != 0)
      reject("cache", "the buffers that new_cache made", "others");
    first_pages.push_back({pool.data, pool.bytes / pool.rows});
  }
  return first_pages;
}

Batch batch_of(const AdmitArgs& args, Device device) {
  const int count = count_sequences("seq_offsets", args.seq_offsets, device);
  const Input& table = args.page_table;
  Check("page_table", table, device)
      .dtype({DType::int32, DType::int64})
      .shape("[B, pages of a sequence]", {count, table.sizes.size() > 1 ? table.sizes[1] : 1});
  check_range("rows", args.rows, 0, kMaxCount);
  check_range("page_size", args.page_size, kMinPageSize, kMaxPageSize);
  const Integers targets = integers_of("num_targets", args.num_targets, device, "[B]", count);
  return {
      .sequences = count,
      .key_rows = static_cast<int>(args.rows),
      .query_rows = static_cast<int>(args.rows),
      .longest = kMaxCount,
      .seq_offsets = integers_of("seq_offsets", args.seq_offsets, device, "[B + 1]", count + 1),
      .q_offsets = {},
      .seq_lengths = {},
      .num_targets = targets,
      .num_contexts = integers_of("num_contexts", args.num_contexts, device, "[B]", count),
      .page_table = {.log2_page_size = std::countr_zero(static_cast<unsigned>(args.page_size)),
                     .pages = static_cast<int>(args.records ? args.records->sizes[0] : kMaxCount),
                     .entries = {table.data, stride_of(table, 1), table.dtype == DType::int64},
                     .sequence_stride = stride_of(table, 0),
                     .width = table.sizes[1],
                     .cached_lengths =
                         integers_of("cached_lengths", args.cached_lengths, device, "[B]", count),
                     .num_targets = targets,
                     .append = true}};
}

}  // namespace

void plan(const ChecksumArgs& args, Call& call) {
  begin(args.like.device, "checksum", call);
  const OutputPtr parts = call.output("parts", args.parts, DType::int64, "", {kChecksumParts});
  enqueue_checksum(args.weights, args.seed, parts.as<std::int64_t>(), call);
}

void plan(const ClearPagesArgs& args, Call& call) {
  Check("numbers", args.numbers, args.numbers.device)
      .dtype({DType::int32})
      .shape_if(args.numbers.sizes.size() == 1 && is_contiguous(args.numbers), "[pages]");
  begin(args.numbers.device, "clear_pages", call);
  const ClearPagesParams params{first_pages_of(args.pools, call.device()),
                                args.pools.empty() ? 0 : args.pools[0].rows,
                                {static_cast<const int*>(args.numbers.data),
                                 static_cast<std::size_t>(args.numbers.sizes[0])}};
  if (!params.numbers.empty() && params.pages > 0) dispatch(params, call);
}

void plan(const CopyPagesArgs& args, Call& call) {
  const Input& numbers = args.numbers;
  Check("numbers", numbers, numbers.device)
      .dtype({DType::int32})
      .shape_if(numbers.sizes.size() == 2 && numbers.sizes[1] == 2 && is_contiguous(numbers),
                "[pages, 2]");
  begin(numbers.device, "copy_pages", call);
  const auto first_pages = first_pages_of(args.pools, call.device());
  const auto first_host_pages = first_pages_of(args.host_pools, Device{});
  if (!std::ranges::equal(first_pages, first_host_pages, {}, &Bytes::count, &Bytes::count))
    reject("cache", "the buffers that new_cache made", "others");
  if (first_pages.empty() || numbers.sizes[0] == 0) return;
  const auto pages = [](const Memory& pool) {
    return static_cast<int>(std::min<std::int64_t>(pool.rows, kMaxCount));
  };
  dispatch(CopyPagesParams{first_pages,
                           first_host_pages,
                           {pages(args.pools[0]), pages(args.host_pools[0])},
                           {static_cast<const PagePair*>(numbers.data),
                            static_cast<std::size_t>(numbers.sizes[0])},
                           args.to_device,
                           args.to_host},
           call);
}

void plan(const AdmitArgs& args, Call& call) {
  const Device device = args.records ? args.records->device : args.page_table.device;
  const Batch batch = batch_of(args, device);
  check_range("lookahead", args.lookahead, 0, static_cast<int>(Lookahead::all_later_rows));
  begin(device, "admit", call);
  auto* const checksum = call.scratch<std::int64_t>(args.records ? kChecksumParts : 0);
  if (args.records) enqueue_checksum(args.weights, args.seed, checksum, call);
  const void* block = args.block && args.records ? args.block->data : nullptr;
  const AdmitParams problem{
      .batch = batch,
      .timestamps = times_of("timestamps", args.timestamps, device, "[rows of x]", args.rows),
      .query_timestamps =
          times_of("query_timestamps", args.query_timestamps, device, "[rows of x]", args.rows),
      .checksum = checksum,
      .options = args.options,
      .lookahead = static_cast<Lookahead>(args.lookahead),
      .records = args.records ? static_cast<Record*>(args.records->data) : nullptr,
      .block = args.is_address ? nullptr : static_cast<const Block*>(block),
      .block_at = args.is_address ? static_cast<const Block* const*>(block) : nullptr,
      .admitted =
          call.output("admitted", args.admitted, DType::int32, "", {batch.sequences}).as<int>()};
  dispatch(problem, call);
  call.enqueue_gpu_check();
}

}  // namespace hyperfuse::hstu
