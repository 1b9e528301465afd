// Checks attention's offsets, counts and timestamps on the host.
#include "core/dtype.hpp"
#include "core/host_values.hpp"
#include "hstu/attention/plan/attention_inputs.hpp"

namespace hyperfuse::hstu {
namespace {

void fetch_table(HostValues& host, PageTable& table, std::int64_t sequences, Device device) {
  host.fetch(table.cached_lengths, sequences);
  host.fetch(table.offsets, sequences + 1);
  host.fetch(table.last_page_lengths, sequences);
  host.fetch(table.num_targets, sequences);
  if (device.kind == DeviceKind::cpu) return;
  Integers& entries = table.entries;
  entries.data = host.fetch({entries.data,
                             entries.is_int64 ? DType::int64 : DType::int32,
                             {sequences, table.width},
                             device,
                             {table.sequence_stride, entries.stride}});
}

// Only on the CPU, where it precedes any write.
template <class T>
void check_saturation(const AttentionParams& problem, const Sequence& sequence, Bad kind,
                      const HeadRows& rows, const Pages& pages, int width) {
  for (int position = sequence.first_query; position < problem.batch.stored(sequence); ++position) {
    for (int head = 0; head < problem.kv_heads; ++head) {
      const T* values = rows.at<T>(sequence.k_row_offset + position, head);
      for (int i = 0; i < width; ++i) {
        const auto value = static_cast<float>(static_cast<double>(values[i]));
        if (saturates_fp8(value / pages.scale(head))) reject_if(bad(kind, head));
      }
    }
  }
}

void check_fp8(const AttentionParams& problem) {
  const PagedKv& pages = problem.pages;
  for (int head = 0; head < problem.kv_heads; ++head) reject_if(pages.bad_scale(head));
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
  HostValues host(device, stream);
  host.fetch(batch.seq_offsets, batch.sequences + 1);
  host.fetch(batch.q_offsets, batch.sequences + 1);
  host.fetch(batch.seq_lengths, batch.sequences);
  host.fetch(batch.num_targets, batch.sequences);
  host.fetch(batch.q_lengths, batch.sequences);
  host.fetch(batch.num_contexts, batch.sequences);
  fetch_table(host, batch.page_table, batch.sequences, device);
  if (relative.timestamps.is_floating())
    host.fetch(relative.timestamps, DType::float64, batch.key_rows);
  if (relative.query_timestamps.is_floating())
    host.fetch(relative.query_timestamps, DType::float64, batch.query_rows);

  for (int i = 0; i < batch.sequences; ++i) reject_if(bad_offsets(batch, i));
  if (!relative.has_floating_times()) relative.timestamps = relative.query_timestamps = {};
  for (int i = 0; i < batch.sequences; ++i) {
    Sequence sequence{};
    reject_if(bad_sequence(batch, i, sequence));
    reject_if(bad_entry(batch, sequence, relative.timestamps, relative.query_timestamps));
  }
  if (device.kind == DeviceKind::cpu && problem.pages.is_fp8()) check_fp8(problem);
}

}  // namespace hyperfuse::hstu
