#include "hstu/sm90/attention.hpp"

#include "hstu/backends.hpp"

namespace hyperfuse::hstu::sm90 {
namespace {

template <class Body>
void with_sweeps(const Attention& problem, Body body) {
  switch (extras_of(problem)) {
    case Extras::none:
      return body(Sweeps<Extras::none>{});
    case Extras::relative:
      return body(Sweeps<Extras::relative>{});
    case Extras::dense:
      return body(Sweeps<Extras::dense>{});
  }
}

}  // namespace

void forward(const Attention& problem, Call& call) {
  with_sweeps(problem, [&](auto sweeps) { sweeps.forward(problem, call); });
}

void backward(const Attention& problem, Call& call) {
  with_sweeps(problem, [&](auto sweeps) { sweeps.backward(problem, call); });
}

}  // namespace hyperfuse::hstu::sm90
