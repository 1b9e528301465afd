// The products of some rows with many others, on the tensor cores of any GPU.
//
// A block has kBlockM rows, 16 a warp, and visits tiles of kBlockN others. Both come through shared
// memory a chunk of 128 bytes at a time, so rows of any width fit. A pair's score has the same bits
// wherever in a tile it lies.
#pragma once

#include "gpu/sm80/tile.cuh"
#include "retrieval/common/params.hpp"

namespace hyperfuse::retrieval {

inline constexpr int kMainloopThreads = 128;
inline constexpr int kBlockM = kMainloopThreads / gpu::kWarpSize * gpu::kWarpRows;

// Calls body<Operand>() with the A operand for the table's type. `Half` is that for fp16, and
// `Exact` that for fp32 without tf32.
template <class Half = gpu::sm80::OperandA<gpu::fp16>, class Exact = gpu::sm80::InfinityOperandA,
          class Body>
void with_operand(const Embeddings& embeddings, Body body) {
  const DType dtype = embeddings.table.dtype;
  if (dtype == DType::bfloat16) return body.template operator()<gpu::sm80::OperandA<gpu::bf16>>();
  if (dtype == DType::float16) return body.template operator()<Half>();
  if (embeddings.allows_tf32) return body.template operator()<gpu::sm80::Tf32OperandA>();
  body.template operator()<Exact>();
}

// For `Mainloop::score`: the table's rows from `first` on.
HF_DEVICE auto rows_from(int first, int items) {
  return [first, left = items - first](int i) { return i < left ? first + i : kNoItem; };
}

template <class Operand, int kBlockN, int kStages = 2>
struct Mainloop {
  using T = typename Operand::Element;
  static constexpr int kChunk = 128 / sizeof(T);
  template <int kRows>
  using Tile = gpu::sm80::Tile<T, kRows, kChunk>;

  static constexpr int kUnit = Tile<kBlockM>::kUnit;
  static constexpr int kUnits = kChunk / kUnit;
  static constexpr int kRowsAtOnce = kMainloopThreads / kUnits;

  Tile<kBlockM> m[kStages];
  Tile<kBlockN> n[kStages];

  // The row of a tile that this thread copies in that pass.
  static HF_DEVICE int row_in_pass(int pass) {
    return pass * kRowsAtOnce + static_cast<int>(gpu::unhoisted_thread_index() / kUnits);
  }

  // Starts to load a chunk of rows. row_of(pass, i) gives the matrix's row for the tile's row i, or
  // a negative number for zeros.
  template <int kRows>
  static HF_DEVICE void load(Tile<kRows>& tile, const Matrix& matrix, int width, int chunk,
                             const auto& row_of) {
    const auto unit = static_cast<int>(gpu::unhoisted_thread_index() % kUnits);
    const int first_row = row_in_pass(0);
    const int column = chunk * kChunk + unit * kUnit;
    const int values = min(width - column, kUnit);
    const bool converts = sizeof(T) == 4 && matrix.dtype != DType::float32;
    const auto for_rows = [&](auto body) {
#pragma unroll 4
      for (int pass = 0; pass < kRows / kRowsAtOnce; ++pass) {
        const int i = first_row + pass * kRowsAtOnce;
        const int row = row_of(pass, i);
        body(static_cast<T*>(tile.unit(i, unit)), max(row, 0), row < 0 ? 0 : max(values, 0));
      }
    };
    if (!converts && matrix.is_aligned_to(kAlignment, sizeof(T))) {
      // A copy of part of a unit takes several times the instructions.
      if (width % kUnit == 0) [[likely]] {
        const auto target =
            static_cast<std::uint32_t>(__cvta_generic_to_shared(tile.unit(first_row, unit)));
        const T* source = matrix.at<T>(0) + column;
        HF_UNROLL
        for (int pass = 0; pass < kRows / kRowsAtOnce; ++pass) {
          const int row = row_of(pass, first_row + pass * kRowsAtOnce);
          ptx::cp_async_or_zeros(row >= 0 && values > 0,
                                 target + pass * kRowsAtOnce * Tile<kRows>::kRowBytes,
                                 source + row * matrix.stride);
        }
        return;
      }
      return for_rows([&](T* target, int row, int count) {
        ptx::cp_async(count * sizeof(T), target, matrix.at<T>(row) + (count > 0 ? column : 0));
      });
    }
    if constexpr (sizeof(T) == 4) {
      if (!converts) {
        return for_rows([&](T* target, int row, int count) {
          gpu::sm80::load_unaligned(target, matrix.at<T>(row) + column, count);
        });
      }
    }
    gpu::with_entry_type<false>(matrix.dtype, [&]<class From>() {
      if constexpr (sizeof(From) == 2 && (sizeof(T) == 4 || std::is_same_v<From, T>)) {
        for_rows([&](T* target, int row, int count) {
          float read[kUnit];
          HF_UNROLL
          for (int i = 0; i < kUnit; ++i)
            read[i] = i < count ? static_cast<float>(matrix.at<From>(row)[column + i]) : 0;
          *reinterpret_cast<gpu::Vector<T, kUnit>*>(target) = gpu::Vector<T, kUnit>::rounded(read);
        });
      }
    });
  }

  // Adds that chunk's share to the warp's scores.
  HF_DEVICE void multiply(float (&scores)[kBlockN / 2], int width, int chunk, int stage) const {
    // Short chains take a second set of registers, so they come a part of the tile at a time.
    constexpr int kPart = Operand::kNeedsShortChains ? kBlockN / 2 : kBlockN;
    HF_UNROLL
    for (int row = 0; row < kBlockN; row += kPart) {
      gpu::sm80::gemm_qk<Operand>(
          *reinterpret_cast<float (*)[kPart / 2]>(scores + row / 2),
          m[stage].template part<gpu::kWarpRows>(gpu::warp_index() * gpu::kWarpRows),
          n[stage].template part<kPart>(row), min(width - chunk * kChunk, kChunk));
    }
  }

  // Calls load(tile, step, stage) and later compute(tile, step, stage), for each step of each tile.
  static HF_DEVICE void run(int tiles, int steps, const auto& load, const auto& compute) {
    struct Place {
      int tile = 0, step = 0;
    } loaded, computed;
    const auto advance = [&](Place& place) {
      place = place.step + 1 < steps ? Place{place.tile, place.step + 1} : Place{place.tile + 1, 0};
    };
    HF_NO_UNROLL
    for (unsigned turn = 0; computed.tile < tiles; ++turn) {
      ptx::cp_async_wait<kStages - 2>();
      __syncthreads();
      if (loaded.tile < tiles) load(loaded.tile, loaded.step, turn % kStages);
      ptx::cp_async_commit();
      advance(loaded);
      if (turn < kStages - 1) continue;  // The first turns only load.
      compute(computed.tile, computed.step, (turn + 1) % kStages);
      advance(computed);
    }
  }

  // Calls epilogue(tile, the warp's scores) for each tile. m_row(i) is a row of the queries.
  // n_rows(tile) returns the same function for the table, so that a tile's place is found once.
  HF_DEVICE void score(const Embeddings& embeddings, int tiles, const auto& m_row,
                       const auto& n_rows, const auto& epilogue) {
    static_assert(kStages == 2);
    const int width = embeddings.width;
    const int chunks = ceil_div(width, kChunk);
    float scores[kBlockN / 2] = {};
    run(
        tiles, chunks,
        [&](int tile, int chunk, int stage) {
          // One or two chunks of the queries stay in their stages.
          if (chunks > 2 || tile < 2 / chunks)
            load(m[stage], embeddings.query, width, chunk, [&](int, int i) { return m_row(i); });
          const auto n_row = n_rows(tile);
          load(n[stage], embeddings.table, width, chunk, [&](int, int i) { return n_row(i); });
        },
        [&](int tile, int chunk, int stage) {
          multiply(scores, width, chunk, stage);
          if (chunk + 1 < chunks) return;
          epilogue(tile, scores);
          HF_UNROLL
          for (float& each : scores) each = 0;
        });
  }
};

}  // namespace hyperfuse::retrieval
