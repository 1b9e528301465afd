// math/dropout.hpp, with a block of Philox in each lane.
#pragma once

#include "math/dropout.hpp"
#include "simd/vector.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {

// The factors of one segment.
template <int kMaxColumns>
class DropoutFactors {
 public:
  HF_INLINE void draw(const Dropout& dropout, std::int64_t row, int segment, int size) {
    threshold_ = static_cast<int>(dropout.threshold);
    scale_ = dropout.scale.as<float>();
    for (int column = 0; dropout && column < size; column += kColumns) {
      draw_blocks(dropout.key(), Dropout::counter(row, segment, column), bits_ + column);
    }
  }

  HF_INLINE Floats apply(std::int64_t column, Floats values) const {
    if (threshold_ == 0) return values;
    const auto bits = reinterpret_cast<Ints>(load_halves(bits_ + column));
    return values * (bits < threshold_ ? Floats{} : splat(scale_));
  }

 private:
  static constexpr int kColumns = kLanes * Dropout::kRun;

  static HF_INLINE void draw_blocks(std::uint64_t key, Philox first, std::uint16_t* bits) {
    Words words[4];
    HF_EACH
    for (int i = 0; i < 4; ++i) words[i] = Words{} + first.words[i];
    words[0] += reinterpret_cast<Words>(lane_numbers());
    const std::uint32_t keys[2] = {static_cast<std::uint32_t>(key),
                                   static_cast<std::uint32_t>(key >> 32U)};
    HF_EACH
    for (unsigned round = 0; round < Philox::kRounds; ++round) {
      const Words factors[2] = {words[0], words[2]};
      HF_EACH
      for (int i = 0; i < 2; ++i) {
        Words high;
        const Words low = multiply_wide(factors[1 - i], Philox::kMultipliers[1 - i], high);
        words[2 * i] = high ^ words[2 * i + 1] ^ (keys[i] + round * Philox::kKeySteps[i]);
        words[2 * i + 1] = low;
      }
    }
    // Two rounds of interleaving put each lane's four words side by side.
    Floats pairs[4];
    Floats blocks[4];
    HF_EACH
    for (int i = 0; i < 2; ++i) {
      interleave(reinterpret_cast<Floats>(words[i]), reinterpret_cast<Floats>(words[i + 2]),
                 pairs[2 * i], pairs[2 * i + 1]);
    }
    HF_EACH
    for (int i = 0; i < 2; ++i)
      interleave(pairs[i], pairs[i + 2], blocks[2 * i], blocks[2 * i + 1]);
    std::memcpy(bits, blocks, sizeof(blocks));
  }

  int threshold_ = 0;
  float scale_ = 1;
  alignas(64) std::uint16_t bits_[kMaxColumns];
};

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
