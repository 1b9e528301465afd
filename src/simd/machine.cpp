#include "simd/machine.hpp"

#include <algorithm>

#include "core/dtype.hpp"

#if HYPERFUSE_SIMD && defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace hyperfuse::simd {
namespace {

#if HYPERFUSE_SIMD && defined(__x86_64__)
// The compiler's checks also ask whether the system saves the registers. Not every compiler has one
// for F16C and AMX.
struct CpuidLeaf {
  unsigned a = 0, b = 0, c = 0, d = 0;

  explicit CpuidLeaf(unsigned leaf) { __get_cpuid_count(leaf, 0, &a, &b, &c, &d); }
};

Backend find_best_backend() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      (CpuidLeaf(1).c & bit_F16C) == 0) {
    return Backend::reference;
  }
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")
             ? Backend::avx512
             : Backend::avx2;
}

// Linux enables the tile registers only for a process that has requested them.
bool obtain_amx() {
  constexpr unsigned kTilesAndBf16 = 1U << 24U | 1U << 22U;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return __builtin_cpu_supports("avx512bf16") &&
         (CpuidLeaf(7).d & kTilesAndBf16) == kTilesAndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
Backend find_best_backend() { return kBuilt ? Backend::neon : Backend::reference; }
bool obtain_amx() { return false; }
#endif

template <class T>
void load_one_by_one(const Block& source, Tile target) {
  for (int row = 0; row < source.rows; ++row) {
    const T* from = static_cast<const T*>(source.data) + row * source.row_stride;
    for (int column = 0; column < source.columns; ++column) {
      target[row][column] =
          static_cast<float>(static_cast<double>(from[column * source.column_stride]));
    }
    std::fill(target[row] + source.columns, target[row] + round_up(source.columns, kPadding), 0.0F);
  }
}

}  // namespace

Backend best_backend() {
  static const Backend best = find_best_backend();
  return best;
}

const Gemm& Machine::gemm_for(DType dtype) const {
  if (backend != Backend::avx512 || dtype != DType::bfloat16) return exact;
  [[maybe_unused]] static const bool has_amx = obtain_amx();
  if constexpr (kBuilt && !kIsArm) {
    if (has_amx) return avx512::kAmx;
  }
  return exact;
}

void Machine::load(const Block& source, Tile target) const {
  if (source.dtype == DType::boolean) return load_one_by_one<bool>(source, target);
  if (source.dtype != DType::float64 && (source.column_stride == 1 || source.row_stride == 1)) {
    return widen(source, target);
  }
  with_host_type(source.dtype, [&]<class T>() { load_one_by_one<T>(source, target); });
}

void Machine::store(Tile source, int rows, int columns, float factor, void* target, DType dtype,
                    std::int64_t stride) const {
  if (dtype != DType::float64) return narrow(source, rows, columns, factor, target, dtype, stride);
  for (int row = 0; row < rows; ++row) {
    std::transform(source[row], source[row] + columns, static_cast<double*>(target) + row * stride,
                   [factor](float value) { return factor * value; });
  }
}

void enqueue([[maybe_unused]] Call& call,
             [[maybe_unused]] std::function<void(const Machine&)> work) {
  if constexpr (kBuilt) {
    call.enqueue_threaded([backend = call.backend(), work = std::move(work)](ThreadPool& threads) {
      work({HF_SIMD_TABLE(backend, kKernels), backend, threads});
    });
  }
}

}  // namespace hyperfuse::simd
