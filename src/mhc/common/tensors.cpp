#include "mhc/common/tensors.hpp"

#include "core/check.hpp"
#include "core/layout.hpp"
#include "hyperfuse/mhc.hpp"

namespace hyperfuse::mhc {
namespace {

// The size `back` axes from the end, or 0 if there is none.
std::int64_t size_from_end(const Input& tensor, int back) {
  return std::ssize(tensor.sizes) < back ? 0 : tensor.sizes.end()[-back];
}

bool is_stream_count(std::int64_t n) { return n >= 1 && n <= kMaxStreams; }

}  // namespace

Tensors::Tensors(const Input& first, int tail_axes, std::int64_t streams, std::int64_t width,
                 Call& call)
    : call_(&call),
      leading_(with_tail(first.sizes, tail_axes, {})),
      shape_{first.dtype, element_count(leading_), static_cast<int>(streams), width} {
  call.run_on(first.device);
}

Tensors Tensors::of_streams(const Input& x, Call& call) {
  const std::int64_t n = size_from_end(x, 2);
  const std::int64_t d = size_from_end(x, 1);
  Check("x", x, x.device)
      .floating()
      .shape_if(is_stream_count(n) && d >= 1, "[..., n, d] with n from 1 to 8 and d at least 1");
  return {x, 2, n, d, call};
}

Tensors Tensors::of_row(const Input& h, const Input& post, Call& call) {
  const std::int64_t n = size_from_end(post, 1);
  const std::int64_t d = size_from_end(h, 1);
  Check("h", h, h.device).floating().shape_if(d >= 1, "[..., d] with d at least 1");
  Check("post", post, h.device).shape_if(is_stream_count(n), "[..., n] with n from 1 to 8");
  return {h, 1, n, d, call};
}

Tensors Tensors::of_matrices(const Input& logits, Call& call) {
  const std::int64_t n = size_from_end(logits, 1);
  Check("logits", logits, logits.device)
      .floating()
      .shape_if(is_stream_count(n) && size_from_end(logits, 2) == n,
                "[..., n, n] with n from 1 to 8");
  return {logits, 2, n, 0, call};
}

DType Tensors::real() const { return coefficient_dtype(shape_.dtype); }

Tensors::Form Tensors::form_of(Kind kind) const {
  const int n = shape_.streams;
  switch (kind) {
    case Kind::streams:
    case Kind::wide_streams:
      return {"[..., n, d]", with_tail(leading_, 0, {n, shape_.width}), kind != Kind::streams};
    case Kind::row:
      return {"[..., d]", with_tail(leading_, 0, {shape_.width}), false};
    case Kind::gate:
      return {"[..., n]", with_tail(leading_, 0, {n}), true};
    case Kind::matrix:
      return {"[..., n, n]", with_tail(leading_, 0, {n, n}), true};
    case Kind::identity:
      return {"[..., n, 0]", with_tail(leading_, 0, {n, 0}), true};
    case Kind::saved:
      break;
  }
  return {"[..., saved_size(n)]", with_tail(leading_, 0, {saved_size(n)}), true};
}

InputPtr Tensors::input(std::string_view name, const Input& tensor, Kind kind) const {
  const Form form = form_of(kind);
  const Check check(name, tensor, call_->device());
  (form.is_coefficient ? check.widens_to(real()) : check.dtype({shape_.dtype}))
      .shape(form.axes, form.sizes);
  return call_->contiguous(tensor, form.is_coefficient ? real() : shape_.dtype);
}

OutputPtr Tensors::output(std::string_view name, const Output& tensor, Kind kind) const {
  const Form form = form_of(kind);
  return call_->output(name, tensor, form.is_coefficient ? real() : shape_.dtype, form.axes,
                       form.sizes);
}

}  // namespace hyperfuse::mhc
