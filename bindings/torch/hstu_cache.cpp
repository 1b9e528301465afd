// Registers the operators of hstu/admit_params.hpp. They take lists of tensors of any type, which
// argument tables do not describe.
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <tuple>

#include "core/check.hpp"
#include "hstu/admit_params.hpp"
#include "hyperfuse/error_state.hpp"
#include "torch_call.hpp"

namespace hyperfuse::binding {
namespace {

using Tensors = std::vector<Tensor>;

Device device_of(const Tensor& tensor) {
  return tensor.is_cuda() ? Device{DeviceKind::cuda, tensor.get_device_index()} : Device{};
}

bool is_on(Device device, const Tensor& tensor) {
  return (tensor.is_cuda() || tensor.is_cpu()) && device_of(tensor) == device;
}

hstu::Bytes bytes_of(const Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()),
          tensor.numel() * static_cast<std::int64_t>(tensor.element_size())};
}

// Offloaded weights are on another device, and are left out.
hstu::ChecksumArgs model_of(Device device, Tensors& weights, std::int64_t seed) {
  hstu::ChecksumArgs args{.device = device, .tensors = {}, .seed = seed};
  for (Tensor& weight : weights) {
    if (!is_on(device, weight)) continue;
    if (!weight.is_contiguous()) weight = torch::stable::contiguous(weight);
    if (const hstu::Bytes bytes = bytes_of(weight); bytes.data != nullptr)
      args.tensors.push_back(bytes);
  }
  return args;
}

Tensor checksum(const Tensor& like, Tensors weights, std::int64_t seed) {
  const hstu::ChecksumArgs args = model_of(device_of(like), weights, seed);
  return run(args).at(args.parts);
}

void clear_pages(const Tensors& pools, const Tensor& numbers) {
  hstu::ClearPagesArgs args{.first_pages = {}, .numbers = input("numbers", numbers)};
  for (const Tensor& pool : pools) {
    args.pages = pools[0].size(0);
    const hstu::Bytes bytes = bytes_of(pool);
    if (!is_on(args.numbers.device, pool) || !pool.is_contiguous() || pool.size(0) != args.pages ||
        args.pages == 0 || bytes.count / args.pages % 8 != 0) {
      reject("cache", "the buffers that new_cache made", "others");
    }
    args.first_pages.push_back({bytes.data, bytes.count / args.pages});
  }
  run(args);
}

std::optional<Input> optional_input(std::string_view argument, const MaybeTensor& tensor) {
  return tensor ? std::optional(input(argument, *tensor)) : std::nullopt;
}

Tensor admit(const Tensor& page_table, const Tensor& cached_lengths, const Tensor& seq_offsets,
             const MaybeTensor& num_targets, const MaybeTensor& num_contexts,
             const MaybeTensor& timestamps, const MaybeTensor& query_timestamps, Tensors weights,
             std::int64_t rows, std::int64_t page_size, std::int64_t seed, std::int64_t options,
             std::int64_t lookahead, const MaybeTensor& records, const MaybeTensor& block,
             bool is_address) {
  const hstu::AdmitArgs args{
      .page_table = input("page_table", page_table),
      .cached_lengths = input("cached_lengths", cached_lengths),
      .seq_offsets = input("seq_offsets", seq_offsets),
      .num_targets = optional_input("num_targets", num_targets),
      .num_contexts = optional_input("num_contexts", num_contexts),
      .timestamps = optional_input("timestamps", timestamps),
      .query_timestamps = optional_input("query_timestamps", query_timestamps),
      .model = model_of(device_of(records ? *records : page_table), weights, seed),
      .rows = rows,
      .page_size = page_size,
      .options = options,
      .lookahead = lookahead,
      .records = records ? std::optional(writable(input("records", *records))) : std::nullopt,
      .block = optional_input("block", block),
      .is_address = is_address};
  return run(args).at(args.admitted);
}

// For a process without Python, which has no cache and allocates its own pages.
Tensor begin_call(const Tensor& page_table, const Tensor& cached_lengths, const Tensor& seq_offsets,
                  const MaybeTensor& num_targets, const MaybeTensor& num_contexts,
                  const MaybeTensor& timestamps, const MaybeTensor& query_timestamps,
                  const Tensors& /*weights*/, std::int64_t rows, std::int64_t page_size,
                  std::int64_t seed, std::int64_t options, std::int64_t lookahead,
                  const Tensors& /*pages*/) {
  return admit(page_table, cached_lengths, seq_offsets, num_targets, num_contexts, timestamps,
               query_timestamps, {}, rows, page_size, seed, options, lookahead, {}, {}, false);
}

Tensor end_call(const Tensor& result, const Tensors& /*inputs*/, const MaybeTensor& /*table*/) {
  return torch::stable::clone(result);
}

// `gpu` is the CUDA ordinal whose current stream to wait for after a bad value, or -1.
std::tuple<std::int64_t, std::int64_t> counters(std::int64_t gpu) {
  const Device device = gpu < 0 ? Device{} : Device{DeviceKind::cuda, static_cast<int>(gpu)};
  default_error_state().check(TorchCall::current_stream(device));
  return {default_error_state().thrown(), appending_calls()};
}

constexpr std::string_view kCall =
    "Tensor page_table, Tensor cached_lengths, Tensor seq_offsets, Tensor? num_targets, "
    "Tensor? num_contexts, Tensor? timestamps, Tensor? query_timestamps, Tensor[] weights, "
    "SymInt rows, int page_size, int seed, int options, int lookahead, ";

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hyperfuse, library) {
  const std::string call(kCall);
  library.def("hstu_checksum(Tensor like, Tensor[] weights, int seed) -> Tensor");
  library.def("hstu_clear_pages(Tensor(a!)[] pools, Tensor numbers) -> ()");
  library.def(
      ("hstu_admit(" + call + "Tensor(a!)? records, Tensor? block, bool is_address) -> Tensor")
          .c_str());
  library.def(("hstu_begin_call(" + call + "Tensor[] pages) -> Tensor").c_str());
  library.def("hstu_end_call(Tensor result, Tensor[] inputs, Tensor? page_table) -> Tensor");
  library.def("hstu_counters(int gpu) -> (int, int)");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CompositeExplicitAutograd, library) {
  library.impl("hstu_checksum", TORCH_BOX(&checksum));
  library.impl("hstu_clear_pages", TORCH_BOX(&clear_pages));
  library.impl("hstu_admit", TORCH_BOX(&admit));
  library.impl("hstu_begin_call", TORCH_BOX(&begin_call));
  library.impl("hstu_end_call", TORCH_BOX(&end_call));
  library.impl("hstu_counters", TORCH_BOX(&counters));
}

}  // namespace hyperfuse::binding
