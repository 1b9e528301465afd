#include "core/gather.hpp"

#include "core/layout.hpp"
#include "core/number.hpp"

namespace hyperfuse {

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

void gather_on_cpu(const Input& source, void* target, DType target_dtype) {
  const StridedIndex index(source);
  const std::int64_t count = element_count(source.sizes);
  with_host_type(source.dtype, [&]<class From>() {
    with_host_type(target_dtype, [&]<class To>() {
      const auto* from = static_cast<const From*>(source.data);
      for (std::int64_t i = 0; i < count; ++i) {
        static_cast<To*>(target)[i] = static_cast<To>(static_cast<double>(from[index.offset(i)]));
      }
    });
  });
}

}  // namespace hyperfuse
