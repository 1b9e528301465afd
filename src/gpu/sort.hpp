// A stable sort by CUB.
#pragma once

#include <cstdint>

#include "core/call.hpp"

namespace hyperfuse::gpu {

struct Pairs {
  std::uint32_t* keys;
  void* values;  // Of 8 bytes each.
};

class PairSort {
 public:
  // Takes its memory from the call.
  PairSort(Pairs pairs, std::int64_t count, std::uint32_t largest_key, Call& call);

  // Launches the sort, which overwrites the given pairs, and returns where the sorted ones will be.
  Pairs run(void* stream) const;

 private:
  Pairs sort(void* scratch, std::size_t& bytes, void* stream) const;

  Pairs given_, other_;
  std::int64_t count_;
  int bits_;
  std::size_t bytes_ = 0;
  void* scratch_ = nullptr;
};

}  // namespace hyperfuse::gpu
