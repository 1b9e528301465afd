// A checked attention call as the back ends see it.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/call.hpp"
#include "hstu/attention/formulas/bad_values.hpp"
#include "hstu/attention/formulas/key_ranges.hpp"
#include "hstu/attention/formulas/relative_bias.hpp"
#include "hyperfuse/hstu.hpp"

namespace hyperfuse::hstu {

// [rows, heads, width], contiguous along the last axis. Strides are in elements. On the GPU each
// head's row starts on a 16-byte boundary, unless it is fp32 in a call without pages.
struct HeadRows {
  const void* data = nullptr;
  std::int64_t row_stride = 0, head_stride = 0;

  template <class T>
  HF_HOST_DEVICE const T* at(std::int64_t row, int head) const {
    return static_cast<const T*>(data) + row * row_stride + head * head_stride;
  }
};

// [pages, page_size, heads, width]. Strides are in elements.
struct Pages {
  void* data = nullptr;
  std::int64_t page_stride = 0, row_stride = 0, head_stride = 0, column_stride = 0;
  const float* scales = nullptr;  // By head, for FP8; null stands for ones.
  std::int64_t scale_stride = 0;

  // Returns where the row of a sequence's item starts.
  HF_HOST_DEVICE std::int64_t offset(const PageTable& table, int index, int position,
                                     int head) const {
    return table.page(index, position >> table.log2_page_size) * page_stride +
           table.row_in_page(position) * row_stride + head * head_stride;
  }

  template <class E>
  HF_HOST_DEVICE E* at(const PageTable& table, int index, int position, int head = 0) const {
    return static_cast<E*>(data) + offset(table, index, position, head);
  }

  HF_HOST_DEVICE float scale(int head) const {
    return scales == nullptr ? 1 : scales[head * scale_stride];
  }
};

struct PagedKv {
  DType dtype = DType::float32;  // Of `k` and `v`: the call's, or FP8.
  Pages k = {}, v = {}, timestamps = {};
  bool saturate = true;  // Otherwise a new value that is too large for FP8 is a bad one.

  HF_HOST_DEVICE bool is_fp8() const { return dtype == DType::float8_e4m3fn; }

  HF_HOST_DEVICE BadValue bad_scale(int head) const {
    const auto is_valid = [](float scale) { return scale > 0 && scale <= FLT_MAX; };
    if (!is_valid(k.scale(head))) return bad(Bad::k_scale, head, 0, 0, 0, k.scale(head));
    return is_valid(v.scale(head)) ? BadValue{} : bad(Bad::v_scale, head, 0, 0, 0, v.scale(head));
  }
};

// Up to 464 a value rounds to FP8's largest. NaN stays NaN.
HF_HOST_DEVICE bool saturates_fp8(float value) { return std::fabs(value) > 464; }

// A dense bias or mask, [sequences, heads, queries, keys]; null if absent. A broadcast axis has
// stride 0.
struct DenseMatrices {
  const void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t sequence_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  HF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  HF_HOST_DEVICE std::int64_t offset(int sequence, int head, int query, int key) const {
    return sequence * sequence_stride + head * head_stride + query * query_stride +
           key * key_stride;
  }
};

struct Scale {
  Scalar number;
  const float* values = nullptr;  // If not null, used instead of `number`.
  std::int64_t stride = 0;

  HF_HOST_DEVICE bool is_per_row() const { return stride != 0; }

  template <class Real>
  HF_HOST_DEVICE Real at(std::int64_t query_row) const {
    return values == nullptr ? number.as<Real>() : values[query_row * stride];
  }
};

// [sequences, heads, size, size], contiguous, of the bias's type. Either count may be 1 for all.
struct BiasGradient {
  OutputPtr values = {};
  int sequences = 0, heads = 0;
  std::int64_t size = 0;
};

struct AttentionParams {
  DType dtype;
  int heads, kv_heads, qk_size, v_size;
  FastDivmod heads_per_kv_head;
  Batch batch;  // On the GPU its values are unchecked.
  MaskSettings masks;
  HeadRows q, k, v;
  Scalar alpha;
  Scale scale;
  DenseMatrices bias, mask;
  RelativeBiasParams relative;
  Scalar bias_scale = Scalar(1);
  KeyRanges key_ranges = {};
  PagedKv pages = {};  // If `batch` has a page table.
  bool allows_tf32 = false;
  bool is_backward = false;
  // Forward only.
  OutputRows out = {};
  // Backward only.
  HeadRows grad_out = {};
  OutputRows grad_q = {}, grad_k = {}, grad_v = {};
  BiasGradient grad_bias = {};
  // If not null, q, k and v are the SiLU of these, which then get the gradients.
  InputRows q_before_silu = {}, k_before_silu = {}, v_before_silu = {};

  HF_HOST_DEVICE Visibility visibility(const Sequence& sequence) const { return {masks, sequence}; }

  HF_HOST_DEVICE int kv_head_of(int head) const { return heads_per_kv_head.quotient(head); }

  std::int64_t time_of_key(const Sequence& sequence, int key) const {
    if (key >= batch.cached(sequence)) return relative.timestamps[sequence.k_row_offset + key];
    return *pages.timestamps.at<std::int64_t>(batch.page_table, sequence.index, key);
  }

  template <class T>
  static HF_HOST_DEVICE T* row_of(OutputRows result, int width, std::int64_t row, int head) {
    return result.at<T>(row) + std::int64_t{head} * width;
  }
};

// What is added to or multiplies the scores. `dense` is for values that are read element by
// element; a relative bias then takes the generic path too, which alone knows groups of targets.
enum class BiasMode : std::uint8_t { none, relative, dense };

inline BiasMode bias_mode_of(const AttentionParams& problem) {
  // The forward applies a scale for each row in its epilogue.
  const bool scales_scores = problem.is_backward && problem.scale.is_per_row();
  if (problem.bias || problem.mask || scales_scores || problem.relative.has_target_groups())
    return BiasMode::dense;
  return problem.relative ? BiasMode::relative : BiasMode::none;
}

// Calls body<kHeadDim>() with the smallest of 32, 64, 128 and 256 that holds both head sizes.
template <int kHeadDim = 32, class Body>
void with_padded_head_size(const AttentionParams& problem, Body body) {
  if constexpr (kHeadDim < kMaxHeadSize) {
    if (problem.qk_size > kHeadDim || problem.v_size > kHeadDim) {
      return with_padded_head_size<2 * kHeadDim>(problem, body);
    }
  }
  return body.template operator()<kHeadDim>();
}

// Each of these queues its work on the call, which has at least one head, one row of q and one of
// k.
namespace reference {
void forward(const AttentionParams& problem, Call& call);
void backward(const AttentionParams& problem, Call& call);
// Stores the new rows in pages, for every CPU back end. Their `forward` reads pages too.
void append(const AttentionParams& problem, Call& call);
}  // namespace reference

namespace cpu {
void forward(const AttentionParams& problem, Call& call);
// Computes every gradient except that of a dense bias.
void backward(const AttentionParams& problem, Call& call);
void bias_backward(const AttentionParams& problem, Call& call);
}  // namespace cpu

}  // namespace hyperfuse::hstu
