// Stores each sequence's new rows, but its targets, after its cached ones.
#include "core/dtype.hpp"
#include "hstu/attention/params.hpp"

namespace hyperfuse::hstu::reference {
namespace {

template <class T>
void store_item(const AttentionParams& problem, const HeadRows& rows, const Pages& pages, int width,
                const Sequence& sequence, int position) {
  const PageTable& table = problem.batch.page_table;
  for (int head = 0; head < problem.kv_heads; ++head) {
    const T* values = rows.at<T>(sequence.k_row_offset + position, head);
    if (problem.pages.is_fp8()) {
      auto* stored = pages.at<Float8>(table, sequence.index, position, head);
      for (int i = 0; i < width; ++i) {
        // The quotient is rounded to fp32, as on a GPU.
        const auto value = static_cast<float>(static_cast<double>(values[i]));
        stored[i * pages.column_stride] = Float8(value / pages.scale(head));
      }
    } else {
      T* stored = pages.at<T>(table, sequence.index, position, head);
      for (int i = 0; i < width; ++i) stored[i * pages.column_stride] = values[i];
    }
  }
}

template <class T>
void store_sequence(const AttentionParams& problem, const Sequence& sequence) {
  const PagedKv& pages = problem.pages;
  const int end = problem.batch.stored(sequence);
  for (int position = sequence.first_query; position < end; ++position) {
    store_item<T>(problem, problem.k, pages.k, problem.qk_size, sequence, position);
    store_item<T>(problem, problem.v, pages.v, problem.v_size, sequence, position);
    if (!problem.relative.time.values) continue;
    *pages.timestamps.at<std::int64_t>(problem.batch.page_table, sequence.index, position) =
        problem.time_of_key(sequence, position);
  }
}

}  // namespace

void append(const AttentionParams& problem, Call& call) {
  call.enqueue([problem](void* /*stream*/) {
    for (int index = 0; index < problem.batch.sequences; ++index) {
      Sequence sequence{};
      problem.batch.read(index, sequence);
      with_host_type(problem.dtype, [&]<class T>() { store_sequence<T>(problem, sequence); });
    }
  });
}

}  // namespace hyperfuse::hstu::reference
