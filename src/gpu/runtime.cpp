#include "gpu/runtime.hpp"

#include "gpu/driver.hpp"

namespace hyperfuse::gpu {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

std::vector<DeviceInfo> query_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return {};
  std::vector<DeviceInfo> found;
  found.reserve(count);
  for (int device = 0; device < count; ++device) {
    found.push_back({.capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                                   attribute(cudaDevAttrComputeCapabilityMinor, device),
                     .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device)});
  }
  return found;
}

int current_device() {
  int index = 0;
  check(cudaGetDevice(&index));
  return index;
}

struct ContextFunctions {
  PFN_cuCtxGetCurrent_v4000 get;
  PFN_cuCtxSetCurrent_v4000 set;
};

const ContextFunctions& context_functions() {
  static const ContextFunctions functions{
      .get = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent", 4000),
      .set = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent", 4000)};
  return functions;
}

}  // namespace

const std::vector<DeviceInfo>& devices() {
  static const std::vector<DeviceInfo> found = query_devices();
  return found;
}

const DeviceInfo& current_device_info() { return devices().at(current_device()); }

void expect_hopper_backend(int shared_bytes) {
  if (active_backend({DeviceKind::cuda, current_device()}) == Backend::sm90) return;
  throw std::logic_error("a kernel of the cuda back end asked for " + std::to_string(shared_bytes) +
                         " bytes of shared memory, more than every GPU has");
}

std::optional<void*> exchange_context(int device) {
  CUcontext previous = nullptr;
  if (context_functions().get(&previous) != CUDA_SUCCESS) previous = nullptr;
  // A new thread has no context yet, and encoding a tensor map needs one.
  if (previous != nullptr && current_device() == device) return std::nullopt;
  check(cudaSetDevice(device));
  return previous;
}

// NOLINTNEXTLINE(bugprone-exception-escape): `exchange_context` has looked the function up.
void restore_context(void* context) noexcept {
  context_functions().set(static_cast<CUcontext>(context));
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void check_stream(void* stream) {
  auto* const queue = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(queue, &capture));
  if (capture == cudaStreamCaptureStatusInvalidated) check(cudaErrorStreamCaptureInvalidated);
  // The query would itself invalidate a capture.
  if (capture == cudaStreamCaptureStatusActive) return;
  if (const cudaError_t status = cudaStreamQuery(queue); status != cudaErrorNotReady) check(status);
}

bool has_green_context(void* stream) {
  static const auto get_context =
      driver_function<PFN_cuStreamGetGreenCtx_v12040>("cuStreamGetGreenCtx", 12040);
  CUgreenCtx context = nullptr;
  return get_context(static_cast<CUstream>(stream), &context) == CUDA_SUCCESS && context != nullptr;
}

void fill_zeros(void* target, std::size_t bytes, void* stream) {
  check(cudaMemsetAsync(target, 0, bytes, static_cast<cudaStream_t>(stream)));
}

void fill_zeros(void* target, std::size_t pitch, std::size_t row_bytes, std::size_t rows,
                void* stream) {
  check(cudaMemset2DAsync(target, pitch, 0, row_bytes, rows, static_cast<cudaStream_t>(stream)));
}

void* allocate_mapped(std::size_t bytes) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  void* data = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  check(status);
  return data;
}

void free_mapped(void* data) noexcept { cudaFreeHost(data); }

void wait_for(void* stream) { check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream))); }

void copy_to_host(void* target, const void* source, std::size_t bytes, void* stream) {
  auto* const queue = static_cast<cudaStream_t>(stream);
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, queue));
  check(cudaStreamSynchronize(queue));
}

}  // namespace hyperfuse::gpu
