// Checks and stages the mHC operators' tensors, whose shapes all follow from a few sizes.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/call.hpp"
#include "mhc/params.hpp"

namespace hyperfuse::mhc {

enum class Kind : std::uint8_t {
  streams,       // [..., n, d]
  row,           // [..., d]
  wide_streams,  // [..., n, d]; this and the rest are coefficients.
  gate,          // [..., n]
  matrix,        // [..., n, n]
  saved,         // [..., saved_size(n)]
};

class Arguments {
 public:
  // These read the sizes from the tensors, and put the call on their device.
  static Arguments of_streams(const Input& x, Call& call);
  static Arguments of_row(const Input& h, const Input& post, Call& call);
  static Arguments of_matrices(const Input& logits, Call& call);

  const Extent& extent() const { return extent_; }
  DType real() const;

  In input(std::string_view name, const Input& tensor, Kind kind) const;
  Out output(std::string_view name, const Output& tensor, Kind kind) const;

 private:
  struct Form {
    std::string_view axes;
    Shape sizes;
    bool is_coefficient;
  };

  Arguments(const Input& first, int tail_axes, std::int64_t streams, std::int64_t width,
            Call& call);

  Form form_of(Kind kind) const;

  Call* call_;
  Shape leading_;
  Extent extent_;
};

// `post`, without its output.
Mix mix_inputs(const Arguments& arguments, In x, const Input& h, const Input& post,
               const Input& comb);

}  // namespace hyperfuse::mhc
