// Time buckets: finding them, reading tables by them, and summing by them.
#include <bit>
#include <limits>

#include "hstu/common/simd.hpp"
#include "simd/vector.hpp"

HF_TARGET_BEGIN
namespace hyperfuse::simd::HF_TARGET {
namespace {

// table[index]. Neighbouring events have neighbouring buckets, so a load and a permute usually
// replace the gather.
HF_INLINE Floats entries_of(const float* table, Ints index) {
  constexpr int kLastStart = hstu::kMaxLastBucket + 1 - kLanes;
  const int start = smaller(smaller(index[0], index[kLanes - 1]), kLastStart);
  const Ints lanes = index - start;
  if (equal_lanes(lanes & (kLanes - 1), lanes) != kAllLanes) [[unlikely]] {
    return gather(table, index);
  }
  return permute(load(table + start), lanes);
}

// Relative error 1e-5 for x >= 1. For smaller x the result is at most 0.
HF_INLINE Floats rough_log2(Floats x) {
  constexpr int kRootOfHalf = 0x3F3504F3;
  const auto bits = reinterpret_cast<Ints>(x);
  const Ints exponent = (bits - kRootOfHalf) >> 23;
  const auto rest = reinterpret_cast<Floats>(bits - exponent * (1 << 23));
  // ln(rest) = 2 atanh(z)
  const Floats z = (rest - 1) / (rest + 1);
  const Floats series =
      multiply_add(multiply_add(z * z, splat(0.2F), splat(1.0F / 3)), z * z, splat(1));
  const Floats result = multiply_add(z * (2 * std::numbers::log2e_v<float>), series,
                                     __builtin_convertvector(exponent, Floats));
  return max(result, x - std::numeric_limits<float>::max());  // Keeps infinity infinite.
}

// BucketScale::bucket, for vectors.
template <class Time>
void find_buckets(const hstu::Buckets& buckets, Time now, const Time* times, std::int32_t* found,
                  int count) {
  constexpr int kAtOnce = 128;
  const hstu::BucketScale scale = buckets.scale;
  float gaps[kAtOnce] = {};
  for (int first = 0; first < count; first += kAtOnce) {
    const int padded = smaller(round_up(count - first, kPadding), kAtOnce);
    for (int i = 0; i < padded; ++i) gaps[i] = hstu::time_between(now, times[first + i]);
    for (int i = 0; i < padded; i += kLanes) {
      const auto gap = reinterpret_cast<Floats>(load_bytes<Words>(gaps + i) & 0x7FFFFFFFU);
      const Floats share = min(max(rough_log2(gap) * scale.share_per_log2, splat(0)), splat(1));
      const Ints edge =
          __builtin_convertvector(share * static_cast<float>(scale.last) + 0.5F, Ints);
      store_bytes(found + first + i, gap < entries_of(buckets.edges, edge) ? edge - 1 : edge);
    }
  }
}

void look_up(const void* table, const std::int32_t* buckets, void* out, int bytes, int count) {
  const auto pair_at = [&](int column, std::byte* to) {
    const auto* entries = static_cast<const float*>(table);
    const Floats first = entries_of(entries, load_bytes<Ints>(buckets + column));
    const Floats second = entries_of(entries, load_bytes<Ints>(buckets + column + kLanes));
    if (bytes == 4) return store(reinterpret_cast<float*>(to), first, second);
    store_halves(to, reinterpret_cast<Words>(first), reinterpret_cast<Words>(second));
  };
  auto* to = static_cast<std::byte*>(out);
  int column = 0;
  for (; column + kPair <= count; column += kPair) pair_at(column, to + column * bytes);
  if (column == count) return;
  alignas(Floats) std::byte rest[2 * sizeof(Floats)];
  pair_at(column, rest);
  std::memcpy(to + column * bytes, rest, (count - column) * bytes);
}

void add_by_bucket(const float* terms, const std::int32_t* buckets, BucketSum* sums, int count) {
  const auto add_to = [sums](int bucket, Floats values) {
    store_bytes(sums + bucket, load_bytes<Doubles>(sums + bucket) + sum_of_halves(values));
  };
  for (int column = 0; column < count; column += kLanes) {
    const Floats values = load(terms + column);
    const auto index = load_bytes<Ints>(buckets + column);
    const int first = buckets[column];
    const int last = buckets[column + kLanes - 1];
    const unsigned in_first = equal_lanes(index, Ints{} + first);
    if (in_first == kAllLanes) {
      add_to(first, values);
    } else if ((in_first | equal_lanes(index, Ints{} + last)) == kAllLanes) {
      add_to(first, zero_unless(in_first, values));
      add_to(last, zero_unless(~in_first, values));
    } else {
      HF_EACH
      for (int i = 0; i < kLanes; ++i) sums[buckets[column + i]].values[i % 8] += terms[column + i];
    }
  }
}

}  // namespace

constinit const BucketKernels kBucketKernels{.bucket_integers = find_buckets<std::int64_t>,
                                             .bucket_reals = find_buckets<double>,
                                             .look_up = look_up,
                                             .add_by_bucket = add_by_bucket};

}  // namespace hyperfuse::simd::HF_TARGET
HF_TARGET_END
