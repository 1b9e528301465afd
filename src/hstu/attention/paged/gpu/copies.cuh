// A paged work tile's copies: into shared memory by cp.async, and its new rows into the pages.
//
// Each row has its own address, so rows that do not exist are never read, and come as zeros.
#pragma once

#include "gpu/fp8.cuh"
#include "gpu/launch.cuh"
#include "hstu/attention/paged/gpu/params.hpp"
#include "ptx/async_copy.cuh"

namespace hyperfuse::hstu {

// Which 16 bytes of a tile of kRows rows of type E a thread copies in each of its passes.
template <class C, class E, int kRows>
struct CopyLayout {
  static constexpr int kUnit = gpu::kFullVector<E>;
  static constexpr int kUnits = C::kHeadDim / kUnit;
  static constexpr int kPassRows = C::kThreads / kUnits;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  // A unit of FP8 is widened to this many.
  static constexpr int kParts = kUnit / gpu::kFullVector<typename C::T>;
  // Rows this close lie in one page.
  static constexpr int kPassesPerPage = larger(kMinPageSize / kPassRows, 1);
  static constexpr int kLookups = kPasses / kPassesPerPage;

  static HF_DEVICE int unit() { return static_cast<int>(threadIdx.x % kUnits); }
  static HF_DEVICE int row(int pass) {
    return static_cast<int>(threadIdx.x / kUnits) + pass * kPassRows;
  }
  static HF_DEVICE bool has_row() { return kPassRows <= kRows || row(0) < kRows; }

  // FP8 lands in the row that it is widened in. Its units stay neighbours, or else L2 would send
  // each sector twice. Neighbouring rows use different halves, which avoids bank conflicts.
  static HF_DEVICE void* target(auto& tile, int pass) {
    return unit_in(tile, pass, kParts > 1 ? unit() + row(0) % 2 * kUnits : unit());
  }

  // A swizzle repeats after 8 rows, so most passes differ by a constant.
  static HF_DEVICE void* unit_in(auto& tile, int pass, int number) {
    const int rows = pass * kPassRows;
    return static_cast<std::byte*>(tile.unit(row(0) + rows % 8, number)) +
           rows / 8 * 8 * tile.kRowBytes;
  }

  // The first of this thread's columns, or 0 if it has none; and their bytes.
  static HF_DEVICE int column(int width) { return unit() * kUnit < width ? unit() * kUnit : 0; }
  static HF_DEVICE int bytes(int width) {
    return min(max(width - unit() * kUnit, 0), kUnit) * static_cast<int>(sizeof(E));
  }

  // `source(pass)` gives the row's first element, even if the row is not one of the first `rows`.
  static HF_DEVICE void copy(auto& tile, int rows, int width, auto source) {
    if (!has_row()) return;
    HF_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      ptx::cp_async(row(pass) < rows ? bytes(width) : 0, target(tile, pass),
                    source(pass) + column(width));
  }
};

template <class C>
struct PagedStage {
  typename C::KvTile k, v;
};

// An N tile lies either in pages or in the new rows.
template <class C>
class PagedCopies {
  using T = typename C::T;
  using Wide = CopyLayout<C, T, C::kBlockN>;
  using Narrow = CopyLayout<C, gpu::fp8, C::kBlockN>;

 public:
  HF_DEVICE PagedCopies(const PagedParams& params, const MTile& tile, int kv_head)
      : params_(params),
        problem_(params.problem),
        tile_(tile),
        kv_head_(kv_head),
        cached_(params.problem.batch.cached(tile.sequence)) {
    const PageTable& table = problem_.batch.page_table;
    entries_ = static_cast<const std::byte*>(table.entries.data) +
               table.first_entry(tile.sequence.index) * table.entries.bytes();
  }

  HF_DEVICE int cached() const { return cached_; }

  HF_DEVICE void load_q(typename C::QTile& target) const {
    using Layout = CopyLayout<C, T, C::kBlockM>;
    const Sequence& sequence = tile_.sequence;
    const int first = tile_.first;
    const int first_row = sequence.q_row_offset + sequence.first_query;
    const int rows = params_.tiling.packed_rows(sequence) - first;
    const FastDivmod& sharers = problem_.heads_per_kv_head;
    Layout::copy(target, rows, problem_.qk_size, [&](int pass) {
      const int row = first + min(Layout::row(pass), rows - 1);
      return problem_.q.at<T>(first_row + sharers.quotient(row),
                              kv_head_ * sharers.divisor() + sharers.remainder(row));
    });
  }

  // Call it well before `load` of the same tile, to hide the table's latency.
  HF_DEVICE void look_up_pages(int first) {
    if (first >= cached_) return;
    if (C::is_fp8(problem_.pages)) return look_up<Narrow>(first);
    look_up<Wide>(first);
  }

  HF_DEVICE void load(PagedStage<C>& stage, std::int64_t* times, int first) const {
    if (problem_.tables.edges != nullptr && threadIdx.x < C::kBlockN) load_time(times, first);
    if (first >= cached_) [[unlikely]] {
      load_new(stage.k, problem_.k, problem_.qk_size, first);
      load_new(stage.v, problem_.v, problem_.v_size, first);
    } else if (C::is_fp8(problem_.pages)) {
      load_cached<gpu::fp8>(stage, first);
    } else {
      load_cached<T>(stage, first);
    }
  }

  // Each thread widens what it has loaded itself, and a row belongs to one warp.
  HF_DEVICE void widen(PagedStage<C>& stage, int first) const {
    if (!C::is_fp8(problem_.pages) || !params_.has_aligned_pages || first >= cached_ ||
        !Narrow::has_row())
      return;
    constexpr int kPartWords = 4 / Narrow::kParts;
    // Alternating the order of the parts avoids bank conflicts.
    const bool swaps_parts = (Narrow::unit() & 4) != 0;
    HF_UNROLL
    for (int operand = 0; operand < 2; ++operand) {
      auto& tile = operand == 0 ? stage.k : stage.v;
      uint4 loaded[Narrow::kPasses];
      HF_UNROLL
      for (int pass = 0; pass < Narrow::kPasses; ++pass)
        loaded[pass] = *static_cast<uint4*>(Narrow::target(tile, pass));
      __syncwarp();
      HF_UNROLL
      for (int pass = 0; pass < Narrow::kPasses; ++pass) {
        const std::uint32_t words[4] = {loaded[pass].x, loaded[pass].y, loaded[pass].z,
                                        loaded[pass].w};
        std::uint32_t ordered[4];
        HF_UNROLL
        for (int i = 0; i < 4; ++i) ordered[i] = swaps_parts ? words[i ^ kPartWords] : words[i];
        HF_UNROLL
        for (int part = 0; part < Narrow::kParts; ++part) {
          const auto wide = gpu::widen_fp8<T>(ordered + part * kPartWords);
          const int number = Narrow::unit() * Narrow::kParts + (swaps_parts ? part ^ 1 : part);
          *static_cast<uint4*>(Narrow::unit_in(tile, pass, number)) = {
              wide.words[0], wide.words[1], wide.words[2], wide.words[3]};
        }
      }
    }
  }

  // Stores the new items whose first packed row is in this M tile. No block reads them from pages.
  HF_DEVICE void append() const {
    const Sequence& sequence = tile_.sequence;
    const FastDivmod& sharers = problem_.heads_per_kv_head;
    const auto item_from = [&](int row) {
      return sequence.first_query + sharers.quotient(row + sharers.divisor() - 1);
    };
    const int end = min(item_from(tile_.first + C::kBlockM), problem_.batch.stored(sequence));
    HF_NO_UNROLL
    for (int position = item_from(tile_.first) + Wide::row(0); position < end;
         position += Wide::kPassRows) {
      const int row = sequence.k_row_offset + position;
      store_unit(problem_.pages.k, position, problem_.k.at<T>(row, kv_head_), problem_.qk_size);
      store_unit(problem_.pages.v, position, problem_.v.at<T>(row, kv_head_), problem_.v_size);
      if (problem_.tables.edges != nullptr && kv_head_ == 0 && Wide::unit() == 0) {
        *row_in<std::int64_t>(problem_.pages.timestamps, position, 0) =
            problem_.tables.key_times[row];
      }
    }
  }

 private:
  // A page number's low half is enough, since it has been checked.
  HF_DEVICE unsigned page_of(unsigned position) const {
    const unsigned number = position >> problem_.batch.page_table.log2_page_size;
    return __ldg(reinterpret_cast<const unsigned*>(entries_ + number * params_.entry_stride));
  }

  template <class E>
  HF_DEVICE E* row_in(const Pages& pages, int position, int head) const {
    return static_cast<E*>(pages.data) + page_of(position) * pages.page_stride +
           problem_.batch.page_table.row_in_page(position) * pages.row_stride +
           head * pages.head_stride;
  }

  template <class Layout>
  HF_DEVICE void look_up(int first) {
    HF_UNROLL
    for (int i = 0; i < Layout::kLookups; ++i)
      pages_[i] = page_of(min(first + Layout::row(i * Layout::kPassesPerPage), cached_ - 1));
  }

  // Columns past the tile's last item repeat its time.
  HF_DEVICE void load_time(std::int64_t* times, int first) const {
    const Sequence& sequence = tile_.sequence;
    const int position = first + static_cast<int>(threadIdx.x);
    const std::int64_t* source =
        first < cached_
            ? row_in<std::int64_t>(problem_.pages.timestamps, min(position, cached_ - 1), 0)
            : problem_.tables.key_times +
                  (sequence.k_row_offset + min(position, sequence.length - 1));
    ptx::cp_async_cached<sizeof(*source)>(times + threadIdx.x, source);
  }

  HF_DEVICE void load_new(typename C::KvTile& target, const HeadRows& source, int width,
                          int first) const {
    const int first_row = tile_.sequence.k_row_offset + first;
    const int rows = tile_.sequence.length - first;
    Wide::copy(target, rows, width, [&](int pass) {
      return source.at<T>(first_row + min(Wide::row(pass), rows - 1), kv_head_);
    });
  }

  template <class E>
  HF_DEVICE void load_cached(PagedStage<C>& stage, int first) const {
    using Layout = CopyLayout<C, E, C::kBlockN>;
    if (!params_.has_aligned_pages) [[unlikely]] {
      load_elements<E>(stage.k, problem_.pages.k, problem_.qk_size, first);
      return load_elements<E>(stage.v, problem_.pages.v, problem_.v_size, first);
    }
    if (!Layout::has_row()) return;
    // This is most of the mainloop's instructions, so it keeps to 32-bit factors.
    const auto load = [&](typename C::KvTile& target, const Pages& pages, int width,
                          auto is_whole) {
      const auto* of_thread = reinterpret_cast<const std::byte*>(
          static_cast<const E*>(pages.data) + kv_head_ * pages.head_stride + Layout::column(width));
      const auto times = [](unsigned index, std::int64_t stride) {
        return std::uint64_t{index} * static_cast<unsigned>(stride * sizeof(E));
      };
      HF_UNROLL
      for (int pass = 0; pass < Layout::kPasses; ++pass) {
        const int position = first + Layout::row(pass);
        const std::byte* source =
            of_thread + times(pages_[pass / Layout::kPassesPerPage], pages.page_stride) +
            times(problem_.batch.page_table.row_in_page(position), pages.row_stride);
        const int bytes = position < cached_ ? Layout::bytes(width) : 0;
        ptx::cp_async(is_whole ? kAlignment : bytes, Layout::target(target, pass), source);
      }
    };
    const auto load_both = [&](auto is_whole) {
      load(stage.k, problem_.pages.k, is_whole ? C::kHeadDim : problem_.qk_size, is_whole);
      load(stage.v, problem_.pages.v, is_whole ? C::kHeadDim : problem_.v_size, is_whole);
    };
    if (first + C::kBlockN <= cached_ && min(problem_.qk_size, problem_.v_size) == C::kHeadDim)
        [[likely]]
      return load_both(std::true_type{});
    load_both(std::false_type{});
  }

  template <class E>
  HF_DEVICE void load_elements(typename C::KvTile& target, const Pages& pages, int width,
                               int first) const {
    HF_NO_UNROLL
    for (auto i = static_cast<int>(threadIdx.x); i < C::kBlockN * C::kHeadDim; i += C::kThreads) {
      const int row = i / C::kHeadDim;
      const int column = i % C::kHeadDim;
      float value = 0;
      if (first + row < cached_ && column < width)
        value = static_cast<float>(
            row_in<E>(pages, first + row, kv_head_)[column * pages.column_stride]);
      static_cast<T*>(target.unit(row, column / Wide::kUnit))[column % Wide::kUnit] =
          static_cast<T>(value);
    }
  }

  HF_DEVICE void store_unit(const Pages& pages, int position, const T* values, int width) const {
    const int first = Wide::unit() * Wide::kUnit;
    const int end = min(first + Wide::kUnit, width);
    if (C::is_fp8(problem_.pages)) {
      auto* stored = row_in<gpu::fp8>(pages, position, kv_head_);
      const float scale = pages.scale(kv_head_);
      HF_NO_UNROLL
      for (int i = first; i < end; ++i)
        stored[i * pages.column_stride] = gpu::fp8(static_cast<float>(values[i]) / scale);
      return;
    }
    T* stored = row_in<T>(pages, position, kv_head_);
    if (params_.has_aligned_pages && end - first == Wide::kUnit)
      return gpu::store(stored + first, gpu::load<Wide::kUnit>(values + first));
    HF_NO_UNROLL
    for (int i = first; i < end; ++i) stored[i * pages.column_stride] = values[i];
  }

  const PagedParams& params_;
  const GpuAttentionParams& problem_;
  const MTile& tile_;
  int kv_head_, cached_;
  const std::byte* entries_;
  unsigned pages_[Wide::kLookups] = {};  // Of this thread's rows in the next tile.
};

}  // namespace hyperfuse::hstu
