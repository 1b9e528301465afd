// mHC's reference back end is plain loops in double precision, a token at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/call.hpp"
#include "core/dtype.hpp"
#include "mhc/common/params.hpp"

namespace hyperfuse::mhc::reference {

template <class T>
using Coefficient = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Queues body<N, T>() for the call's number of streams and their type.
template <class Body>
void enqueue_typed(const ProblemShape& shape, Call& call, Body body) {
  call.enqueue([shape, body](void* /*stream*/) {
    with_host_type(shape.dtype, [&]<class T>() {
      with_streams(shape.streams, [&]<int N>() { body.template operator()<N, T>(); });
    });
  });
}

template <class Body>
void for_each_token(std::int64_t tokens, const Call& call, Body body) {
  for (std::int64_t token = 0; token < tokens; ++token) {
    call.check_interrupt();
    body(token);
  }
}

template <int N, class T>
void read_column(const T* token, std::int64_t width, std::int64_t column, double (&values)[N]) {
  for (int i = 0; i < N; ++i) values[i] = static_cast<double>(token[i * width + column]);
}

}  // namespace hyperfuse::mhc::reference
