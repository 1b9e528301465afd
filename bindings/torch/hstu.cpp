#include "torch_call.hpp"

namespace hyperfuse::binding {
namespace {

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& seq_offsets,
                 std::int64_t max_seq_len, double alpha, std::optional<double> scale, bool causal) {
  const hstu::AttentionArgs args{.q = input("q", q),
                                 .k = input("k", k),
                                 .v = input("v", v),
                                 .seq_offsets = input("seq_offsets", seq_offsets),
                                 .max_seq_len = max_seq_len,
                                 .alpha = alpha,
                                 .scale = scale,
                                 .causal = causal};
  return run(args, args.out);
}

void implement(Library& library) { library.impl("hstu_attention", TORCH_BOX(&attention)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hyperfuse, library) {
  library.def(
      "hstu_attention(Tensor q, Tensor k, Tensor v, Tensor seq_offsets, SymInt max_seq_len, "
      "float alpha, float? scale, bool causal) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(hyperfuse, CUDA, library) { implement(library); }

}  // namespace hyperfuse::binding
