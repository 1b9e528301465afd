#include "core/sum.hpp"
#include "mhc/backends.hpp"
#include "mhc/reference/tokens.hpp"

namespace hyperfuse::mhc::reference {
namespace {

template <class One, class Many>
class TypedFan {
  using Stored = Coefficient<One>;

 public:
  explicit TypedFan(const Fan& fan) : fan_(fan) {}

  void run() const {
    for (std::int64_t token = 0; token < fan_.tokens; ++token) {
      if (fan_.copies) write_copies(token);
      if (fan_.sum) write_sum(token);
    }
    if (fan_.dots) write_dots();
  }

 private:
  double weight(std::int64_t token, std::int64_t j) const {
    return fan_.weights.as<Stored>()[fan_.shared_weights ? j : token * fan_.count + j];
  }

  std::int64_t many_index(std::int64_t token, std::int64_t j, std::int64_t column) const {
    return (token * fan_.count + j) * fan_.width + column;
  }

  double one(std::int64_t token, std::int64_t column) const {
    return static_cast<double>(fan_.one.as<One>()[token * fan_.width + column]);
  }

  double many(std::int64_t token, std::int64_t j, std::int64_t column) const {
    return static_cast<double>(fan_.many.as<Many>()[many_index(token, j, column)]);
  }

  void write_copies(std::int64_t token) const {
    for (std::int64_t j = 0; j < fan_.count; ++j) {
      for (std::int64_t column = 0; column < fan_.width; ++column) {
        fan_.copies.as<Many>()[many_index(token, j, column)] =
            static_cast<Many>(weight(token, j) * one(token, column));
      }
    }
  }

  void write_sum(std::int64_t token) const {
    for (std::int64_t column = 0; column < fan_.width; ++column) {
      double sum = 0;
      for (std::int64_t j = 0; j < fan_.count; ++j)
        sum += weight(token, j) * many(token, j, column);
      fan_.sum.as<One>()[token * fan_.width + column] = static_cast<One>(sum);
    }
  }

  void write_dots() const {
    for (std::int64_t j = 0; j < fan_.count; ++j) {
      double dot = 0;
      for (std::int64_t token = 0; token < fan_.tokens; ++token) {
        if (!fan_.shared_weights) dot = 0;
        dot += sum_of(fan_.width, [&](std::int64_t column) {
          return many(token, j, column) * one(token, column);
        });
        fan_.dots.as<Stored>()[fan_.shared_weights ? j : token * fan_.count + j] =
            static_cast<Stored>(dot);
      }
    }
  }

  Fan fan_;
};

}  // namespace

void run(const Fan& fan, Call& call) {
  call.enqueue([fan](void* /*stream*/) {
    with_host_type(fan.one_dtype, [&]<class One>() {
      if (fan.many_dtype == fan.one_dtype) return TypedFan<One, One>(fan).run();
      TypedFan<One, Coefficient<One>>(fan).run();
    });
  });
}

}  // namespace hyperfuse::mhc::reference
