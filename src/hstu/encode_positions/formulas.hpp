// Which row of each table a row of x gets. Every back end finds the same.
#pragma once

#include <cmath>

#include "core/offsets.hpp"
#include "core/range.hpp"
#include "hstu/common/buckets.hpp"
#include "hstu/common/timestamps.hpp"
#include "hyperfuse/hstu_positions.hpp"

namespace hyperfuse::hstu {

enum class BadPosition : std::uint8_t { offsets = 1, targets, start, timestamp, query_time };

struct TableRows {
  static constexpr int kPadding = -1;  // The row is in no sequence, and its result is zero.
  static constexpr int kSpoiled = -2;  // It depends on a bad value, and its result is NaN.

  int position = kPadding, bucket = 0;

  HF_HOST_DEVICE bool exist() const { return position >= 0; }
  HF_HOST_DEVICE float otherwise() const { return position == kPadding ? 0 : NAN; }
};

// Times keep their fractions here, and may be float32.
struct EventTimes : TimeVector {
  HF_HOST_DEVICE bool has_fractions() const { return is_floating() || dtype == DType::float32; }

  HF_HOST_DEVICE double real(std::int64_t i) const {
    if (dtype == DType::float32) return stored<float>(i);
    return is_floating() ? stored<double>(i) : static_cast<double>((*this)[i]);
  }

  HF_HOST_DEVICE bool is_finite(std::int64_t i) const {
    return !has_fractions() || std::fabs(real(i)) < INFINITY;
  }
};

struct Positions {
  std::int64_t rows = 0;
  int sequences = 0;
  Integers seq_offsets = {}, num_targets = {}, start = {};
  int rows_of_target = 1;
  int context = 0;
  int positions = 0, buckets = 0;  // The tables' rows. There may be no buckets.
  EventTimes timestamps = {}, query_times = {};
  float time_unit = 1;
  TimeBucket time_bucket = TimeBucket::sqrt;

  HF_HOST_DEVICE BadValue bad_sequence(int index) const {
    if (const BadValue found = bad_offsets(BadPosition::offsets, seq_offsets, index, rows))
      return found;
    const std::int64_t most = (seq_offsets[index + 1] - seq_offsets[index]) / rows_of_target;
    if (num_targets && (num_targets[index] < 0 || num_targets[index] > most))
      return bad(BadPosition::targets, index, num_targets[index], most);
    if (start && start[index] < 0) return bad(BadPosition::start, index, start[index]);
    if (query_times && !query_times.is_finite(index))
      return bad(BadPosition::query_time, index, 0, 0, 0, query_times.real(index));
    return {};
  }

  // Any values are safe. `found` gets a bad timestamp of this row.
  HF_HOST_DEVICE TableRows of_row(std::int64_t row, BadValue& found) const {
    if (sequences == 0) return {};
    const int index = sequence_of(seq_offsets, sequences, row);
    const Range64 own{seq_offsets[index], seq_offsets[index + 1]};
    if (row < own.begin || row >= own.end) return {};
    if (bad_sequence(index)) return {TableRows::kSpoiled};
    const std::int64_t i = row - own.begin;
    const std::int64_t history =
        own.size() - (num_targets ? rows_of_target * num_targets[index] : 0);
    const std::int64_t place = i < history ? i : history;
    if (buckets == 0) return {clamped(place + (start ? clamp_position(start[index]) : 0))};

    const EventTimes& now = query_times ? query_times : timestamps;
    const std::int64_t at = query_times ? index : own.end - 1;
    if (!timestamps.is_finite(row))
      found = bad(BadPosition::timestamp, row, 0, 0, 0, timestamps.real(row));
    if (found || !now.is_finite(at)) return {TableRows::kSpoiled};
    const float gap = now.has_fractions() || timestamps.has_fractions()
                          ? time_between(now.real(at), timestamps.real(row))
                          : time_between(now[at], timestamps[row]);
    return {clamped(i < context ? i : history - place + context), bucket_of(gap)};
  }

 private:
  HF_HOST_DEVICE int clamped(std::int64_t position) const {
    return smaller(clamp_position(position), positions - 1);
  }

  // Each step is rounded correctly to fp32, which a GPU's `logf` would not be.
  HF_HOST_DEVICE int bucket_of(float gap) const {
    constexpr float kLeastGap = 1e-6F;
    const float units = (gap > kLeastGap ? gap : kLeastGap) / time_unit;
    const float bucket = time_bucket == TimeBucket::sqrt
                             ? std::sqrt(units)
                             : static_cast<float>(std::log(static_cast<double>(units)));
    if (bucket < 0) return 0;
    return bucket < static_cast<float>(buckets) ? static_cast<int>(bucket) : buckets - 1;
  }
};

}  // namespace hyperfuse::hstu
