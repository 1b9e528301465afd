#include <algorithm>
#include <array>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>

#include "core/check.hpp"
#include "core/choose_kernel.hpp"
#include "core/device.hpp"

namespace hyperfuse {
namespace {

constexpr std::array kBackends{Backend::reference, Backend::cuda,   Backend::sm90,
                               Backend::avx2,      Backend::avx512, Backend::neon};

// The compute capabilities that have machine code.
constexpr std::initializer_list<int> kArchitectures{HYPERFUSE_ARCHITECTURES};

// Machine code also runs on later minor versions. From Hopper on, a build holds Hopper's PTX too.
bool has_code_for(int capability) {
  return std::ranges::any_of(kArchitectures, [&](int built) {
    return built >= 90 ? capability >= 90 : capability >= built && capability < 90;
  });
}

std::string expected_device() {
  if (!kCudaBuilt) return "the CPU, since hyperfuse was built without CUDA";
  std::string names;
  for (const int built : kArchitectures) {
    names.append(names.empty() ? "sm_" : ", sm_").append(std::to_string(built));
  }
  return "the CPU, or a GPU that this build has code for (" + names +
         ") with a driver for the CUDA version that built it";
}

// Empty if no built back end runs on that GPU.
std::optional<Backend> best_for_gpu(int index) {
  if constexpr (kCudaBuilt) {
    if (index >= 0 && index < std::ssize(gpu::devices())) {
      const int capability = gpu::devices()[index].capability;
      if (kSm90Built && capability == 90) return Backend::sm90;
      if (has_code_for(capability)) return Backend::cuda;
    }
  }
  return std::nullopt;
}

bool is_available(Backend backend) {
  if (!is_for_gpu(backend)) return simd::runs_here(backend);
  if constexpr (kCudaBuilt) {
    for (int index = 0; index < std::ssize(gpu::devices()); ++index) {
      if (best_for_gpu(index) >= backend) return true;
    }
  }
  return false;
}

std::optional<Backend> requested_cap() {
  const char* setting = std::getenv("HYPERFUSE_BACKEND");
  if (setting == nullptr || *setting == '\0') return std::nullopt;
  for (const Backend backend : kBackends) {
    if (name(backend) == setting && is_available(backend)) return backend;
  }
  std::string names;
  for (const Backend backend : kBackends) {
    if (is_available(backend)) names.append(names.empty() ? "" : ", ").append(name(backend));
  }
  reject("HYPERFUSE_BACKEND", "a back end available here (" + names + ")", setting);
}

}  // namespace

std::string_view name(Backend backend) {
  constexpr std::array<std::string_view, kBackends.size()> kNames{"reference", "cuda",   "sm90",
                                                                  "avx2",      "avx512", "neon"};
  return kNames.at(static_cast<std::size_t>(backend));
}

std::vector<Backend> built_backends() {
  std::vector<Backend> built(kBackends.begin(), kBackends.end());
  std::erase_if(built, [](Backend backend) {
    if (is_for_gpu(backend)) return !(backend == Backend::sm90 ? kSm90Built : kCudaBuilt);
    return backend != Backend::reference &&
           (!simd::kBuilt || (backend == Backend::neon) != simd::kIsArm);
  });
  return built;
}

BackendLimit backend_limit(Device device) {
  constexpr std::string_view kCapped = "HYPERFUSE_BACKEND rules out a faster back end";
  const std::optional<Backend> cap = requested_cap();
  if (device.kind == DeviceKind::cpu) {
    const Backend best = simd::best_backend();
    if (cap && !is_for_gpu(*cap) && *cap != best) return {*cap, kCapped};
    if (best == Backend::avx512 || best == Backend::neon) return {best};
    if (simd::kIsArm) return {best, "this build has no NEON"};
    return {best,
            best == Backend::avx2 ? "this CPU has no AVX-512" : "this CPU or build has no AVX2"};
  }
  const std::optional<Backend> best = best_for_gpu(device.index);
  if (!best) reject("device", expected_device(), to_string(device));
  if (*best != Backend::sm90) {
    return {*best, kSm90Built ? "this GPU is not a Hopper" : "this build has no Hopper kernels"};
  }
  return cap == Backend::cuda ? BackendLimit{Backend::cuda, kCapped} : BackendLimit{*best};
}

Backend active_backend(Device device) { return backend_limit(device).backend; }

}  // namespace hyperfuse
