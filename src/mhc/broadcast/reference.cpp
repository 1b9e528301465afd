#include "mhc/common/reference.hpp"
#include "core/sum.hpp"
#include "mhc/broadcast/params.hpp"

namespace hyperfuse::mhc::reference {
namespace {

template <class Row, class Streams>
class TypedBroadcast {
  using Stored = Coefficient<Row>;

 public:
  explicit TypedBroadcast(const BroadcastParams& params) : params_(params) {}

  void run() const {
    for (std::int64_t token = 0; token < params_.tokens; ++token) {
      if (params_.copies) write_copies(token);
      if (params_.sum) write_sum(token);
    }
    if (params_.dots) write_dots();
  }

 private:
  double weight(std::int64_t token, std::int64_t j) const {
    return params_.weights.as<Stored>()[params_.shared_weights ? j : token * params_.count + j];
  }

  std::int64_t stream_index(std::int64_t token, std::int64_t j, std::int64_t column) const {
    return (token * params_.count + j) * params_.width + column;
  }

  double row(std::int64_t token, std::int64_t column) const {
    return static_cast<double>(params_.row.as<Row>()[token * params_.width + column]);
  }

  double streams(std::int64_t token, std::int64_t j, std::int64_t column) const {
    return static_cast<double>(params_.streams.as<Streams>()[stream_index(token, j, column)]);
  }

  void write_copies(std::int64_t token) const {
    for (std::int64_t j = 0; j < params_.count; ++j) {
      for (std::int64_t column = 0; column < params_.width; ++column) {
        params_.copies.as<Streams>()[stream_index(token, j, column)] =
            static_cast<Streams>(weight(token, j) * row(token, column));
      }
    }
  }

  void write_sum(std::int64_t token) const {
    for (std::int64_t column = 0; column < params_.width; ++column) {
      double sum = 0;
      for (std::int64_t j = 0; j < params_.count; ++j)
        sum += weight(token, j) * streams(token, j, column);
      params_.sum.as<Row>()[token * params_.width + column] = static_cast<Row>(sum);
    }
  }

  void write_dots() const {
    for (std::int64_t j = 0; j < params_.count; ++j) {
      double dot = 0;
      for (std::int64_t token = 0; token < params_.tokens; ++token) {
        if (!params_.shared_weights) dot = 0;
        dot += sum_of(params_.width, [&](std::int64_t column) {
          return streams(token, j, column) * row(token, column);
        });
        params_.dots.as<Stored>()[params_.shared_weights ? j : token * params_.count + j] =
            static_cast<Stored>(dot);
      }
    }
  }

  BroadcastParams params_;
};

}  // namespace

void run(const BroadcastParams& params, Call& call) {
  call.enqueue([params](void* /*stream*/) {
    with_host_type(params.row_dtype, [&]<class Row>() {
      if (params.streams_dtype == params.row_dtype) return TypedBroadcast<Row, Row>(params).run();
      TypedBroadcast<Row, Coefficient<Row>>(params).run();
    });
  });
}

}  // namespace hyperfuse::mhc::reference
