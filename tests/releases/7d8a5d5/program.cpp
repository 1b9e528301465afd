// Both families on the CPU, with no Python, on inputs whose results are easy to work out.
#include <cmath>
#include <cstdint>
#include <hyperfuse/backend.hpp>
#include <hyperfuse/hstu.hpp>
#include <hyperfuse/mhc.hpp>
#include <iostream>
#include <vector>

namespace {

using namespace hyperfuse;

template <class Args>
void run(void (*function)(const Args&, const Context&), const Args& args) {
  std::vector<std::byte> workspace(workspace_bytes(args));
  function(args, {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
}

bool report(const char* what, double value, double expected) {
  std::cout << what << " = " << value << ", expected " << expected << '\n';
  return std::abs(value - expected) < 1e-4;
}

// With zero weights each gate is a half, `post` is 1, and `comb` averages the streams.
bool run_mhc() {
  constexpr std::int64_t kTokens = 16;
  constexpr std::int64_t kWidth = 4096;
  constexpr auto kFloat = DType::float32;
  const std::vector<float> x(kTokens * 4 * kWidth, 1);
  const std::vector<float> zeros(kWidth * 4 * 24);
  std::vector<float> y(kTokens * kWidth);
  std::vector<float> post(kTokens * 4);
  std::vector<float> comb(kTokens * 4 * 4);
  std::vector<float> x_new(x.size());
  const Input streams{x.data(), kFloat, {kTokens, 4, kWidth}};
  run(mhc::pre, {.x = streams,
                 .fn = {zeros.data(), kFloat, {24, 4 * kWidth}},
                 .scale = {zeros.data(), kFloat, {3}},
                 .base = {zeros.data(), kFloat, {24}},
                 .y = {y.data(), kFloat, {kTokens, kWidth}},
                 .post = {post.data(), kFloat, {kTokens, 4}},
                 .comb = {comb.data(), kFloat, {kTokens, 4, 4}}});
  // A sublayer would turn y into h here.
  run(mhc::post, {.h = {y.data(), kFloat, {kTokens, kWidth}},
                  .x = streams,
                  .post = {post.data(), kFloat, {kTokens, 4}},
                  .comb = {comb.data(), kFloat, {kTokens, 4, 4}},
                  .x_new = {x_new.data(), kFloat, streams.sizes}});
  return report("mHC: x_new", x_new.back(), 3);
}

// Every score is 1, and the last of the second sequence's 30 items sees them all.
bool run_hstu() {
  const Shape sizes{130, 4, 64};
  const std::vector<float> values(sizes[0] * sizes[1] * sizes[2], 1);
  const std::vector<std::int32_t> offsets{0, 100, 130};
  std::vector<float> out(values.size());
  const Input rows{values.data(), DType::float32, sizes};
  run(hstu::attention, {.q = rows,
                        .k = rows,
                        .v = rows,
                        .seq_offsets = {offsets.data(), DType::int32, {3}},
                        .out = {out.data(), DType::float32, sizes},
                        .max_seq_len = 100,
                        .alpha = 1.0 / 64});
  return report("HSTU: out", out.back(), 30.0 / 100 / (1 + std::exp(-1.0)));
}

}  // namespace

int main() {
  std::cout << "back end " << name(active_backend(Device{})) << '\n';
  return run_mhc() && run_hstu() ? 0 : 1;
}
