// The public C++ functions: each operator, and its two queries.
#include "operators.hpp"

#include "core/workspace.hpp"

#define HF_DEFINE_OPERATOR(family, function, Args)          \
  namespace hyperfuse::family {                             \
  void function(const Args& args, const Context& context) { \
    WorkspaceCall call(context);                            \
    plan(args, call);                                       \
    call.finish();                                          \
  }                                                         \
  std::size_t workspace_bytes(const Args& args) {           \
    CountingCall call;                                      \
    plan(args, call);                                       \
    return call.bytes();                                    \
  }                                                         \
  KernelChoice choose_kernel(const Args& args) {            \
    CountingCall call;                                      \
    plan(args, call);                                       \
    return call.kernel();                                   \
  }                                                         \
  }

HF_FOR_EACH_OPERATOR(HF_DEFINE_OPERATOR)
