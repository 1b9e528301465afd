// Checks mHC's tensors and makes them contiguous. All their shapes follow from tokens, n and d.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/argument_table.hpp"
#include "mhc/common/params.hpp"

namespace hyperfuse::mhc {

enum class Kind : std::uint8_t {
  streams,       // [..., n, d]
  row,           // [..., d]
  wide_streams,  // [..., n, d]; this and the rest are coefficients.
  gate,          // [..., n]
  matrix,        // [..., n, n]
  identity,      // [..., n, 0], in place of a matrix
  saved,         // [..., saved_size(n)]
};

inline Kind comb_kind(bool has_comb) { return has_comb ? Kind::matrix : Kind::identity; }

inline Kind comb_kind(const Input& comb) {
  return comb_kind(comb.sizes.empty() || comb.sizes.back() != 0);
}

class Tensors {
 public:
  // These read the sizes from the tensors, and put the call on their device.
  static Tensors of_streams(const Input& x, Call& call);
  static Tensors of_row(const Input& h, const Input& post, Call& call);
  static Tensors of_matrices(const Input& logits, Call& call);

  const ProblemShape& shape() const { return shape_; }
  DType real() const;

  InputPtr input(std::string_view name, const Input& tensor, Kind kind) const;
  OutputPtr output(std::string_view name, const Output& tensor, Kind kind) const;

 private:
  struct Form {
    std::string_view axes;
    Shape sizes;
    bool is_coefficient;
  };

  Tensors(const Input& first, int tail_axes, std::int64_t streams, std::int64_t width, Call& call);

  Form form_of(Kind kind) const;

  Call* call_;
  Shape leading_;
  ProblemShape shape_;
};

// The settings that `pre` and `sinkhorn` share.
inline constexpr auto check_iters = check_between<1, kMaxSinkhornIters>;

inline constexpr auto kEpsAfterSoftmax = HF_CHECKED(eps_after_softmax, check_bool).with(kAdded);

}  // namespace hyperfuse::mhc
