#include "core/gather.hpp"

#include "core/layout.hpp"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"

namespace hyperfuse {
namespace {

constexpr int kThreads = 256;

// The source's innermost axis, where each of its rows is padded to whole vectors in the target.
struct PaddedRow {
  unsigned vectors = 1;
  int width = 1;
  std::int64_t stride = 0;
};

// Each thread writes `kCount` elements. `index` gives the offset of its first in the source.
template <class From, class To, int kCount>
__global__ void gather_kernel(const From* source, To* target, std::int64_t count,
                              const __grid_constant__ StridedIndex index, const PaddedRow row) {
  ptx::pdl_wait_and_trigger();
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= count) return;
  const From* first = source + index.offset(i);
  if constexpr (kCount == 1) {
    target[i] = static_cast<To>(*first);
  } else {
    const int columns_left = row.width - static_cast<int>(i % row.vectors) * kCount;
    gpu::Vector<To, kCount> vector{};
    HF_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const std::uint32_t bits = j < columns_left ? first[j * row.stride] : 0;
      vector.words[j * 4 / kCount] |= bits << (j * 8 * sizeof(To) % 32);
    }
    gpu::store(target + i * kCount, vector);
  }
}

template <class From, class To, int kCount = 1>
void gather(const void* source, void* target, std::int64_t count, const StridedIndex& index,
            void* stream, PaddedRow row = {}) {
  gpu::Launch{.blocks = ceil_div(count, kThreads), .threads = kThreads}.now(
      stream, gather_kernel<From, To, kCount>, static_cast<const From*>(source),
      static_cast<To*>(target), count, index, row);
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
  const bool converts = source.dtype != target_dtype;
  if (!converts && is_aligned(source.data) && vectorise(index, per_vector)) {
    return gather<uint4, uint4>(source.data, target, count / per_vector, index, stream);
  }
  if (converts && source.dtype == DType::float32) {
    return gpu::with_16_bit_type(target_dtype, [&]<class T>() {
      gather<float, T>(source.data, target, count, index, stream);
    });
  }
  if (converts) {
    return gpu::with_16_bit_type(source.dtype, [&]<class T>() {
      gather<T, float>(source.data, target, count, index, stream);
    });
  }
  with_bits_type(size_of(source.dtype), [&]<class Bits>() {
    gather<Bits, Bits>(source.data, target, count, index, stream);
  });
}

void gather_padded_on_gpu(const Input& source, void* target, void* stream) {
  gpu::with_device_type(source.dtype, [&]<class T>() {
    using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;
    constexpr int kCount = gpu::kFullVector<T>;
    Input vectors = source;
    vectors.strides.resize(source.sizes.size());
    for (std::size_t axis = 0; axis < source.sizes.size(); ++axis)
      vectors.strides[axis] = stride_of(source, axis);
    const auto width = static_cast<int>(source.sizes.back());
    const PaddedRow row{static_cast<unsigned>(ceil_div(width, kCount)), width,
                        vectors.strides.back()};
    vectors.sizes.back() = row.vectors;
    vectors.strides.back() *= kCount;
    gather<Bits, Bits, kCount>(source.data, target, element_count(vectors.sizes),
                               StridedIndex(vectors), stream, row);
  });
}

}  // namespace hyperfuse
