// The public C++ functions, and the library's answers about itself.
#include "operators.hpp"

#include "core/workspace.hpp"
#include "hstu/common/cache.hpp"

namespace hyperfuse {
namespace {

// A runner would allocate an output that is left empty, and the caller would never get it.
template <class Args>
void run_composite(const auto& table, Args args, const Context& context) {
  if (context.framework == nullptr) reject("framework", "one in the context", "a null pointer");
  table::for_each_entry(table.results, args, [](const auto& entry, auto& owner) {
    auto& member = entry.member(owner);
    const bool is_wanted = [&] {
      if constexpr (requires { member.has_value(); }) {
        return member.has_value();
      } else {
        return !entry.traits.optional;
      }
    }();
    if (is_wanted && emplaced(member).sizes.empty()) reject(entry.name, "a tensor", "none");
  });
  run(args, Runner{context});
}

}  // namespace

#define HF_DEFINE_PUBLIC(family, function, kOperator)                                    \
  void family::function(const decltype(kOperator)::Args& args, const Context& context) { \
    WorkspaceCall call(context);                                                         \
    plan(args, call);                                                                    \
    call.finish();                                                                       \
  }                                                                                      \
  std::size_t family::workspace_bytes(const decltype(kOperator)::Args& args) {           \
    CountingCall call;                                                                   \
    plan(args, call);                                                                    \
    return call.bytes();                                                                 \
  }                                                                                      \
  KernelChoice family::choose_kernel(const decltype(kOperator)::Args& args) {            \
    CountingCall call;                                                                   \
    plan(args, call);                                                                    \
    return call.kernel();                                                                \
  }
#define HF_DEFINE_COMPOSITE(family, function, kOperator)                                 \
  void family::function(const decltype(kOperator)::Args& args, const Context& context) { \
    run_composite(kOperator, args, context);                                             \
  }
#define HF_DEFINE_NOTHING(family, function, kOperator)

HF_FOR_EACH_OPERATOR(HF_DEFINE_PUBLIC, HF_DEFINE_COMPOSITE, HF_DEFINE_NOTHING)

std::int64_t query(std::string_view name, std::int64_t argument) {
  if (name == "appending_calls") return hstu::appending_calls();
  if (name == "checks_gpu_values") return checks_gpu_values() ? 1 : 0;
  if (name == "checksum_parts") return hstu::kChecksumParts;
  if (name == "max_count") return kMaxCount;
  if (name == "max_head_size") return hstu::kMaxHeadSize;
  if (name == "max_last_bucket") return hstu::kMaxLastBucket;
  if (name == "max_norm_width") return hstu::kMaxNormWidth;
  if (name == "max_parts") return jagged::kMaxParts;
  if (name == "max_positions") return hstu::kMaxPositions;
  if (name == "max_retrieval_width") return retrieval::kMaxWidth;
  if (name == "max_sinkhorn_iters") return mhc::kMaxSinkhornIters;
  if (name == "max_streams") return mhc::kMaxStreams;
  if (name == "max_top_k") return retrieval::kMaxTopK;
  if (name == "saved_size") return mhc::saved_size(static_cast<int>(argument));
  reject("name", "that of a query", name);
}

}  // namespace hyperfuse
