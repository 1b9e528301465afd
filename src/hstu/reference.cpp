// HSTU attention in plain loops and double precision.
#include <algorithm>
#include <array>

#include "core/math.hpp"
#include "core/number.hpp"
#include "core/sum.hpp"
#include "hstu/backends.hpp"

namespace hyperfuse::hstu::reference {
namespace {

template <class T>
void attend(const Attention& problem, std::int64_t first_row, int length, int head, int query) {
  std::array<double, kMaxHeadSize> q{};
  std::array<double, kMaxHeadSize> sum{};
  const T* stored_q = problem.q.at<T>(first_row + query, head);
  for (int i = 0; i < problem.qk_size; ++i) q[i] = static_cast<double>(stored_q[i]);

  const Range keys = problem.visibility.visible_key_range({query, query + 1}, length);
  for (int key = keys.begin; key < keys.end; ++key) {
    if (!problem.visibility(query, key)) continue;
    const T* k = problem.k.at<T>(first_row + key, head);
    const T* v = problem.v.at<T>(first_row + key, head);
    const double dot =
        sum_of(problem.qk_size, [&](std::int64_t i) { return q[i] * static_cast<double>(k[i]); });
    const double weight = math::silu(problem.alpha * dot);
    for (int i = 0; i < problem.v_size; ++i) sum[i] += weight * static_cast<double>(v[i]);
  }

  T* out = problem.out_at<T>(first_row + query, head);
  for (int i = 0; i < problem.v_size; ++i) out[i] = static_cast<T>(problem.scale * sum[i]);
}

void forward(const Attention& problem) {
  with_host_type(problem.dtype, [&]<class T>() {
    const Integers& offsets = problem.seq_offsets;
    const auto row_start = [&](std::int64_t row) { return problem.out_at<T>(row, 0); };
    std::fill(row_start(0), row_start(offsets[0]), T{});
    std::fill(row_start(offsets[problem.sequences]), row_start(problem.rows), T{});

    for (int sequence = 0; sequence < problem.sequences; ++sequence) {
      const auto length = static_cast<int>(offsets[sequence + 1] - offsets[sequence]);
      for (int head = 0; head < problem.heads; ++head) {
        for (int query = 0; query < length; ++query) {
          attend<T>(problem, offsets[sequence], length, head, query);
        }
      }
    }
  });
}

}  // namespace

void run(const Attention& problem, Call& call) {
  call.enqueue([problem](void* /*stream*/) { forward(problem); });
}

}  // namespace hyperfuse::hstu::reference
