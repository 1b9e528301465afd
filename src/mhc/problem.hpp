// Checked mHC calls as the back ends see them: contiguous arrays, the leading axes flattened.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "hyperfuse/tensor.hpp"

namespace hyperfuse::mhc {

inline constexpr int kMaxStreams = 8;
inline constexpr int kMaxSinkhornIters = 100;

// M, the rows of `fn`: n for the gate, n for `post`, n n for `comb`.
HF_HOST_DEVICE constexpr int mix_count(int streams) { return (2 + streams) * streams; }

struct Extent {
  DType dtype;
  std::int64_t tokens;
  int streams;
  std::int64_t width;
};

template <class Real>
struct Settings {
  int sinkhorn_iters;
  Real eps, norm_eps, post_mult;
};

// Projection, coefficients and collapse. `T` is the streams' type and `Real` the coefficients';
// both are void until a back end has dispatched on `dtype`.
template <class T = void, class Real = void, class Scalar = double>
struct Step : Extent {
  const T* x;
  const Real* fn;
  const Real* scale;
  const Real* base;
  T* y;
  Real* post;
  Real* comb;
  Settings<Scalar> settings;

  template <class NewT, class NewReal, class NewScalar>
  Step<NewT, NewReal, NewScalar> as() const {
    return {
        *this,
        static_cast<const NewT*>(x),
        static_cast<const NewReal*>(fn),
        static_cast<const NewReal*>(scale),
        static_cast<const NewReal*>(base),
        static_cast<NewT*>(y),
        static_cast<NewReal*>(post),
        static_cast<NewReal*>(comb),
        {settings.sinkhorn_iters, static_cast<NewScalar>(settings.eps),
         static_cast<NewScalar>(settings.norm_eps), static_cast<NewScalar>(settings.post_mult)}};
  }
};

template <class T>
using GpuStep = Step<T, float, float>;

// `post`.
template <class T = void, class Real = void>
struct Mix : Extent {
  const T* h;
  const T* x;
  const Real* post;
  const Real* comb;
  T* x_new;

  template <class NewT, class NewReal>
  Mix<NewT, NewReal> as() const {
    return {*this,
            static_cast<const NewT*>(h),
            static_cast<const NewT*>(x),
            static_cast<const NewReal*>(post),
            static_cast<const NewReal*>(comb),
            static_cast<NewT*>(x_new)};
  }
};

// Calls body<N>() with N = `streams`.
template <int N = 1, class Body>
void with_streams(int streams, Body body) {
  if constexpr (N < kMaxStreams) {
    if (streams != N) return with_streams<N + 1>(streams, body);
  }
  body.template operator()<N>();
}

}  // namespace hyperfuse::mhc
