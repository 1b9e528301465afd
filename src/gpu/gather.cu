#include "core/gather.hpp"

#include "core/dtype.hpp"
#include "core/layout.hpp"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace hyperfuse {
namespace {

constexpr int kThreads = 256;

template <class From, class To>
__global__ void gather_kernel(const From* source, To* target, std::int64_t count,
                              const __grid_constant__ StridedIndex index) {
  ptx::pdl_wait_and_trigger();
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) target[i] = static_cast<To>(source[index.offset(i)]);
}

template <class From, class To>
void gather(const void* source, void* target, std::int64_t count, const StridedIndex& index,
            void* stream) {
  gpu::Launch{.blocks = ceil_div(count, kThreads), .threads = kThreads}.now(
      stream, gather_kernel<From, To>, static_cast<const From*>(source), static_cast<To*>(target),
      count, index);
}

// Restates `index` in 16-byte units, if the view consists of such runs.
bool vectorise(StridedIndex& index, int per_vector) {
  if (index.axes == 0 || index.strides[0] != 1 || index.sizes[0] % per_vector != 0) return false;
  for (int axis = 1; axis < index.axes; ++axis) {
    if (index.strides[axis] % per_vector != 0) return false;
  }
  index.sizes[0] /= per_vector;
  for (int axis = 1; axis < index.axes; ++axis) index.strides[axis] /= per_vector;
  return true;
}

}  // namespace

void gather_on_gpu(const Input& source, void* target, DType target_dtype, void* stream) {
  StridedIndex index(source);
  const std::int64_t count = element_count(source.sizes);
  const int per_vector = kAlignment / size_of(source.dtype);
  const bool widens = source.dtype != target_dtype;
  if (!widens && is_aligned(source.data) && vectorise(index, per_vector)) {
    return gather<uint4, uint4>(source.data, target, count / per_vector, index, stream);
  }
  gpu::with_device_type(source.dtype, [&]<class T>() {
    (widens ? gather<T, float> : gather<T, T>)(source.data, target, count, index, stream);
  });
}

}  // namespace hyperfuse
