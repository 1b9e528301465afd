#include "gpu/sort.hpp"

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "core/device.hpp"
#include "gpu/error.hpp"

namespace hyperfuse::gpu {

PairSort::PairSort(Pairs pairs, std::int64_t count, std::uint32_t largest_key, Call& call)
    : given_(pairs),
      other_{call.scratch<std::uint32_t>(count), call.scratch<std::uint64_t>(count)},
      count_(count),
      bits_(static_cast<int>(std::bit_width(largest_key))) {
  const DeviceGuard guard(call.device());
  sort(nullptr, bytes_, nullptr);
  scratch_ = call.scratch<std::byte>(static_cast<std::int64_t>(bytes_));
}

Pairs PairSort::run(void* stream) const {
  std::size_t bytes = bytes_;
  return sort(scratch_, bytes, stream);
}

// Without scratch memory it only counts the bytes.
Pairs PairSort::sort(void* scratch, std::size_t& bytes, void* stream) const {
  cub::DoubleBuffer<std::uint32_t> keys(given_.keys, other_.keys);
  cub::DoubleBuffer<std::uint64_t> values(static_cast<std::uint64_t*>(given_.values),
                                          static_cast<std::uint64_t*>(other_.values));
  check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, count_, 0, bits_,
                                        static_cast<cudaStream_t>(stream)));
  return {keys.Current(), values.Current()};
}

}  // namespace hyperfuse::gpu
