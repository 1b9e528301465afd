#include "hstu/plan/check_values.hpp"

#include <vector>

#include "core/device.hpp"
#include "core/dtype.hpp"
#include "core/host_values.hpp"

namespace hyperfuse::hstu {
namespace {

// Points vectors at values that the host can read, which last as long as this does.
class HostVectors {
 public:
  HostVectors(Device device, void* stream) : device_(device), stream_(stream) {}

  void fetch(Integers& values, std::int64_t count) {
    fetch(values, values.is_int64 ? DType::int64 : DType::int32, count);
  }

  void fetch(TimeVector& times, std::int64_t count) {
    if (times.is_floating()) fetch(times, times.dtype, count);
  }

  void fetch(PageTable& table, std::int64_t sequences) {
    fetch(table.cached_lengths, sequences);
    fetch(table.offsets, sequences + 1);
    fetch(table.last_page_lengths, sequences);
    fetch(table.num_targets, sequences);
    if (device_.kind == DeviceKind::cpu) return;
    Integers& entries = table.entries;
    const Input matrix{entries.data,
                       entries.is_int64 ? DType::int64 : DType::int32,
                       {sequences, table.width},
                       device_,
                       {table.sequence_stride, entries.stride}};
    entries.data = copies_.emplace_back(matrix, stream_).data();
  }

 private:
  void fetch(auto& values, DType dtype, std::int64_t count) {
    if (device_.kind == DeviceKind::cpu) return;
    const Input vector{values.data, dtype, {count}, device_, {values.stride}};
    values.data = copies_.emplace_back(vector, stream_).data();
  }

  Device device_;
  void* stream_;
  std::vector<HostValues> copies_;
};

void check(const BadValue& found) {
  if (found) reject_value(found);
}

// Of a call on the CPU, before it writes anything.
template <class T>
void check_saturation(const AttentionParams& problem, const Sequence& sequence, Bad kind,
                      const HeadRows& rows, const Pages& pages, int width) {
  for (int position = sequence.first_query; position < problem.batch.stored(sequence); ++position) {
    for (int head = 0; head < problem.kv_heads; ++head) {
      const T* values = rows.at<T>(sequence.k_row_offset + position, head);
      for (int i = 0; i < width; ++i) {
        const auto value = static_cast<float>(static_cast<double>(values[i]));
        if (saturates_fp8(value / pages.scale(head))) check(bad(kind, head));
      }
    }
  }
}

void check_fp8(const AttentionParams& problem) {
  const PagedKv& pages = problem.pages;
  for (int head = 0; head < problem.kv_heads; ++head) check(pages.bad_scale(head));
  for (int index = 0; !pages.saturate && index < problem.batch.sequences; ++index) {
    Sequence sequence{};
    problem.batch.read(index, sequence);
    with_host_type(problem.dtype, [&]<class T>() {
      check_saturation<T>(problem, sequence, Bad::k_saturates, problem.k, pages.k, problem.qk_size);
      check_saturation<T>(problem, sequence, Bad::v_saturates, problem.v, pages.v, problem.v_size);
    });
  }
}

}  // namespace

void check_attention_values(const AttentionParams& problem, Device device, void* stream) {
  if (!may_check_values(device, stream)) return;
  Batch batch = problem.batch;
  RelativeBiasParams relative = problem.relative;
  HostVectors host(device, stream);
  host.fetch(batch.seq_offsets, batch.sequences + 1);
  host.fetch(batch.q_offsets, batch.sequences + 1);
  host.fetch(batch.seq_lengths, batch.sequences);
  host.fetch(batch.num_targets, batch.sequences);
  host.fetch(batch.q_lengths, batch.sequences);
  host.fetch(batch.num_contexts, batch.sequences);
  host.fetch(batch.page_table, batch.sequences);
  host.fetch(relative.timestamps, batch.key_rows);
  host.fetch(relative.query_timestamps, batch.query_rows);

  for (int i = 0; i < batch.sequences; ++i) check(bad_offsets(batch, i));
  if (!relative.has_floating_times()) relative.timestamps = relative.query_timestamps = {};
  for (int i = 0; i < batch.sequences; ++i) {
    Sequence sequence{};
    check(bad_sequence(batch, i, sequence));
    check(bad_entry(batch, sequence, relative.timestamps, relative.query_timestamps));
  }
  if (device.kind == DeviceKind::cpu && problem.pages.is_fp8()) check_fp8(problem);
}

void enqueue_gpu_check([[maybe_unused]] Call& call) {
  if constexpr (kCudaBuilt) {
    if (!call.on_gpu()) return;
    call.enqueue([device = call.device()](void* stream) {
      if (!may_check_values(device, stream)) return;
      gpu::wait_for(stream);
      default_error_state().check(stream);
    });
  }
}

void check_cache_values(CacheRowsParams problem, Device device, void* stream) {
  if (!may_check_values(device, stream)) return;
  HostVectors host(device, stream);
  host.fetch(problem.seq_offsets, problem.sequences + 1);
  host.fetch(problem.lengths, problem.sequences);
  host.fetch(problem.num_targets, problem.sequences);
  host.fetch(problem.timestamps, problem.rows);
  host.fetch(problem.query_timestamps, problem.rows);
  host.fetch(problem.earlier_lengths, problem.sequences);

  for (int i = 0; i < problem.sequences; ++i)
    check(bad_offsets(Bad::offsets_of_x, problem.seq_offsets, i, problem.rows));
  const bool is_stale = device.kind == DeviceKind::cpu && problem.checksum != nullptr &&
                        !matches(static_cast<std::int64_t>(sum_of_parts(problem.writer)),
                                 static_cast<std::int64_t>(sum_of_parts(problem.checksum)));
  for (int i = 0; i < problem.sequences; ++i) check(problem.bad_slot(i, is_stale));
}

}  // namespace hyperfuse::hstu
