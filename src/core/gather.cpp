#include "core/gather.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "core/parallel.hpp"

namespace hyperfuse {

namespace {

// Copies one innermost row at a time, to avoid a division per element.
template <class From, class To>
void gather_range(const StridedIndex& index, Range64 elements, const From* source, To* target) {
  const std::int64_t run = std::max<std::int64_t>(index.sizes[0], 1);
  const std::int64_t stride = index.strides[0];
  for (std::int64_t i = elements.begin; i < elements.end;) {
    const std::int64_t end = std::min((i / run + 1) * run, elements.end);
    for (std::int64_t at = index.offset(i); i < end; ++i, at += stride) {
      if constexpr (std::is_same_v<From, To>) {
        target[i] = source[at];
      } else {
        target[i] = static_cast<To>(static_cast<double>(source[at]));
      }
    }
  }
}

}  // namespace

StridedIndex::StridedIndex(const Input& view) {
  for (std::size_t axis = view.sizes.size(); axis-- > 0;) {
    const std::int64_t size = view.sizes[axis];
    const std::int64_t stride = stride_of(view, axis);
    if (size == 1) continue;
    if (axes > 0 && stride == strides[axes - 1] * sizes[axes - 1]) {
      sizes[axes - 1] *= size;
    } else {
      sizes[axes] = size;
      strides[axes++] = stride;
    }
  }
}

void gather_on_cpu(const Input& source, void* target, DType target_dtype, ThreadPool& threads) {
  const StridedIndex index(source);
  const auto gather = [&]<class From, class To = From>() {
    parallel_for(threads, element_count(source.sizes), 1, [&](Range64 elements) {
      gather_range(index, elements, static_cast<const From*>(source.data),
                   static_cast<To*>(target));
    });
  };
  if (source.dtype == target_dtype) return with_bits_type(size_of(target_dtype), gather);
  with_host_type(source.dtype, [&]<class From>() {
    with_host_type(target_dtype, [&]<class To>() { gather.template operator()<From, To>(); });
  });
}

}  // namespace hyperfuse
