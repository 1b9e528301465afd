// Dropout's random bits. They depend on the seed and the place alone, so the backward makes them
// again and every back end drops the same values.
#pragma once

#include <cstdint>

#include "core/pointer.hpp"

namespace hyperfuse {

// Philox4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), with the fewest rounds
// that pass its authors' tests.
struct Philox {
  static constexpr int kRounds = 7;
  static constexpr std::uint32_t kMultipliers[2] = {0xD2511F53U, 0xCD9E8D57U};
  static constexpr std::uint32_t kKeySteps[2] = {0x9E3779B9U, 0xBB67AE85U};

  std::uint32_t words[4];  // The counter, and after `encrypt` the random bits.

  HF_HOST_DEVICE void encrypt(std::uint64_t key) {
    auto low_key = static_cast<std::uint32_t>(key);
    auto high_key = static_cast<std::uint32_t>(key >> 32U);
    HF_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const std::uint64_t first = std::uint64_t{kMultipliers[0]} * words[0];
      const std::uint64_t second = std::uint64_t{kMultipliers[1]} * words[2];
      words[0] = static_cast<std::uint32_t>(second >> 32U) ^ words[1] ^ low_key;
      words[1] = static_cast<std::uint32_t>(second);
      words[2] = static_cast<std::uint32_t>(first >> 32U) ^ words[3] ^ high_key;
      words[3] = static_cast<std::uint32_t>(first);
      low_key += kKeySteps[0];
      high_key += kKeySteps[1];
    }
  }

  // From 0 to 7, in the order of little-endian memory.
  HF_HOST_DEVICE std::uint32_t half_word(int i) const {
    return i % 2 == 0 ? words[i / 2] & 0xFFFFU : words[i / 2] >> 16U;
  }
};

// A row is cut into segments, the values that are normalised together. Each run of 8 columns of a
// segment takes one block of Philox, 16 bits a value.
struct Dropout {
  static constexpr int kRun = 8;
  static constexpr std::uint32_t kLevels = 1U << 16U;

  const std::int64_t* seed = nullptr;
  std::uint32_t threshold = 0;  // Values whose bits are below it are dropped.
  Scalar scale{1};              // Multiplies the others.

  HF_HOST_DEVICE explicit operator bool() const { return threshold > 0; }
  HF_HOST_DEVICE std::uint64_t key() const { return threshold > 0 ? *seed : 0; }

  static HF_HOST_DEVICE Philox counter(std::int64_t row, int segment, int column) {
    return {{static_cast<std::uint32_t>(column) / kRun, static_cast<std::uint32_t>(segment),
             static_cast<std::uint32_t>(row),
             static_cast<std::uint32_t>(static_cast<std::uint64_t>(row) >> 32U)}};
  }

  template <class Real>
  HF_HOST_DEVICE Real factor(std::uint32_t bits) const {
    return bits < threshold ? 0 : scale.as<Real>();
  }
};

}  // namespace hyperfuse
