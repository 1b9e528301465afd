// A checked call of the loss or of its backward. `Real` is the type of `result_dtype`.
#pragma once

#include <algorithm>

#include "core/dispatch.hpp"
#include "retrieval/common/params.hpp"
#include "retrieval/loss/formulas.hpp"

namespace hyperfuse::retrieval {

// The parts of `saved`, in their order.
template <class Real>
struct Saved {
  Real* directions;          // [T, D]: the gradient of each row's loss by its query.
  Real* scores;              // [T, R]; nothing if the negatives are shared.
  Softmax<Real>* softmaxes;  // [T]
  Real* total_weight;
};

// Shared negatives are multiplied in tiles. The gradients of a tile of them are summed in parts of
// the queries, so that a few tiles still keep the device busy.
inline constexpr int kSharedTile = 64;

struct LossParams : Embeddings {
  Matrix positives = {};
  Integers targets = {}, table_ids = {};
  Integers sampled = {};  // Null for the whole table.
  std::int64_t sampled_row_stride = 0;
  int negatives = 0;  // R
  bool is_shared = false;
  InputPtr weights = {}, log_q = {};
  Scalar inverse_temperature = {}, eps = {};
  bool normalize = false;
  Reduction reduction = Reduction::mean;
  OutputPtr saved_values = {};

  template <class Real>
  HF_HOST_DEVICE Saved<Real> saved() const {
    Real* scores = saved_values.as<Real>() + std::int64_t{queries} * width;
    auto* softmaxes =
        reinterpret_cast<Softmax<Real>*>(scores + std::int64_t{queries} * own_negatives());
    return {saved_values.as<Real>(), scores, softmaxes,
            reinterpret_cast<Real*>(softmaxes + queries)};
  }

  HF_HOST_DEVICE int own_negatives() const { return is_shared ? 0 : negatives; }

  template <class Real>
  HF_HOST_DEVICE Real weight(std::int64_t row) const {
    return weights ? weights.as<Real>()[row] : 1;
  }

  template <class Real>
  HF_HOST_DEVICE Real log_q_of(std::int64_t item) const {
    return log_q ? log_q.as<Real>()[item] : 0;
  }

  template <class Real>
  HF_HOST_DEVICE UnitNorm<Real> norm(Real squares) const {
    return normalize ? UnitNorm<Real>(squares, eps.as<Real>()) : UnitNorm<Real>();
  }

  // It may be a bad value.
  HF_HOST_DEVICE std::int64_t negative(std::int64_t row, std::int64_t j) const {
    return sampled ? sampled.at_offset(row * sampled_row_stride + j * sampled.stride) : j;
  }

  // A negative is left out if this equals the row's target.
  HF_HOST_DEVICE std::int64_t id_of(std::int64_t item) const {
    return table_ids ? table_ids[item] : item;
  }

  // Returns the negative's row of the table, or kNoItem if it is left out or bad.
  HF_HOST_DEVICE int counted(std::int64_t item, std::int64_t target) const {
    return is_item(item) && id_of(item) != target ? static_cast<int>(item) : kNoItem;
  }

  HF_HOST_DEVICE BadValue bad_target(std::int64_t row) const {
    if (table_ids || is_item(targets[row])) return {};
    return bad(Bad::target, row, targets[row], items);
  }

  HF_HOST_DEVICE BadValue bad_negative(std::int64_t row, std::int64_t j) const {
    if (is_item(negative(row, j))) return {};
    return bad(Bad::sampled, row * negatives + j, negative(row, j), items);
  }
};

struct LossForwardParams : LossParams {
  OutputPtr row_losses = {};  // [T], weighted
  OutputPtr loss = {};        // Null without a reduction.

  // Writes what follows from the sums over the rows.
  template <class Real>
  HF_HOST_DEVICE void write_totals(double losses, double total_weight) const {
    *saved<Real>().total_weight = static_cast<Real>(total_weight);
    if (reduction == Reduction::mean) losses = total_weight == 0 ? 0 : losses / total_weight;
    if (loss) *loss.as<Real>() = static_cast<Real>(losses);
  }
};

struct LossBackwardParams : LossParams {
  InputPtr grad_loss = {};
  OutputPtr grad_query = {}, grad_table = {}, grad_positives = {};  // The last two may be null.
  Matrix wide_query = {};  // The query in float32, where the table's gradient needs that.

  // The gradient of the row's own, unweighted loss. It is exactly 0 for a row that does not count.
  template <class Real>
  HF_HOST_DEVICE Real row_gradient(std::int64_t row) const {
    const Real total = reduction == Reduction::mean ? *saved<Real>().total_weight : 1;
    if (weight<Real>(row) == 0 || total == 0) return 0;
    return grad_loss.as<Real>()[reduction == Reduction::none ? row : 0] *
           (weight<Real>(row) / total);
  }

  // Of the queries, for shared negatives. It depends on the sizes alone, and so do the sums' bits.
  int query_parts() const {
    constexpr int kEnoughTasks = 256;
    const auto tiles =
        static_cast<int>(ceil_div<std::int64_t>(std::max(negatives, 1), kSharedTile));
    return std::clamp(kEnoughTasks / tiles, 1, std::max(queries / (4 * kSharedTile), 1));
  }

  // Whether the negatives' sums go straight to `grad_table`, which saves a tensor of its size.
  bool sums_in_place() const {
    return is_shared && !sampled && negatives == items && query_parts() == 1;
  }
};

// A term of the table's gradient: `coefficient` times a row of the queries or, from T on, a row of
// the shared negatives' sums.
struct alignas(8) Term {
  std::uint32_t source;
  float coefficient;
};

HF_DECLARE_BACKENDS(LossForwardParams)
HF_DECLARE_BACKENDS(LossBackwardParams)

}  // namespace hyperfuse::retrieval
