// What both caches ask of a model: whether it wrote their items, and whether new ones change them.
//
// The checksum of its weights is the same on every device, and takes one pass: the sum,
// over their 64-bit words, of the product of the word's halves, each plus a key of its place (NH
// hash).
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse::hstu {

// A checksum is kept as this many terms, so that a GPU's blocks need not wait for each other.
inline constexpr int kChecksumParts = 128;

// Stands for the checksum of items from a release that kept none.
inline constexpr std::int64_t kUnknownWriter = -1;

HF_HOST_DEVICE bool matches(std::int64_t recorded, std::int64_t present) {
  return recorded == present || recorded == kUnknownWriter;
}

// `tensor` is its number in the model, and `word` counts from its start.
HF_HOST_DEVICE std::uint64_t checksum_term(std::uint32_t low, std::uint32_t high, int tensor,
                                           std::int64_t word) {
  const auto place = static_cast<std::uint32_t>(word) + 0x632BE5ABU * (tensor + 1U);
  return std::uint64_t{low + place * 0x9E3779B1U} * (high + place * 0x85EBCA77U);
}

// Returns the term of a word at any address. If the tensor ends in it, zeros complete it.
HF_HOST_DEVICE std::uint64_t checksum_term_at(const void* data, std::int64_t bytes, int tensor,
                                              std::int64_t word) {
  std::uint64_t bits = 0;
  for (int i = 0; i < 8 && 8 * word + i < bytes; ++i)
    bits |= std::uint64_t{static_cast<const std::uint8_t*>(data)[8 * word + i]} << (8 * i);
  return checksum_term(bits, bits >> 32U, tensor, word);
}

// Adds up the parts from `first` on, in steps that let a GPU's threads share them.
HF_HOST_DEVICE std::uint64_t sum_of_parts(const std::int64_t* parts, int first = 0, int step = 1) {
  std::uint64_t sum = 0;
  for (int i = first; i < kChecksumParts; i += step) sum += parts[i];
  return sum;
}

// What would change a layer's results for the items that it has seen already.
enum class Lookahead : std::uint8_t { nothing, later_items, all_later_rows };

HF_HOST_DEVICE bool changes_cached(Lookahead lookahead, std::int64_t cached, std::int64_t rows,
                                   std::int64_t items) {
  return cached > 0 && lookahead != Lookahead::nothing &&
         (lookahead == Lookahead::later_items ? items : rows) > 0;
}

}  // namespace hyperfuse::hstu
