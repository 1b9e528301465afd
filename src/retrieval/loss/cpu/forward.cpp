// The loss on the CPU. One visit of the negatives gives the loss and the query's gradient.
#include "core/sum.hpp"
#include "retrieval/loss/cpu/shared_negatives.hpp"

namespace hyperfuse::retrieval::cpu {
namespace {

constexpr int kBatch = 64;  // Negatives of one row, which stay in the cache between their two uses.

// The online softmax of one row's negatives.
struct RunningSoftmax {
  float maximum = kNoMaximum<float>;
  double sum = 0;

  // Replaces the scores by their terms, and returns the factor for the earlier terms.
  float add(const simd::LossKernels& kernels, float* scores, int count) {
    const float before = maximum;
    const float added = kernels.exponentiate(scores, count, maximum);
    const float kept = maximum == before ? 1 : std::exp(before - maximum);
    sum = sum * kept + added;
    return kept;
  }
};

class Forward {
 public:
  Forward(const LossForwardParams& params, const simd::Machine& machine)
      : params_(params),
        machine_(machine),
        kernels_(simd::loss_kernels(machine.backend)),
        saved_(params.saved<float>()) {}

  void with_own_negatives(Range rows) const {
    const Buffer query(1, params_.width);
    const Buffer sums(1, params_.width);
    for (int row = rows.begin; row < rows.end; ++row) {
      RunningSoftmax softmax;
      std::fill_n(sums.data, params_.width, 0.0F);
      std::fill_n(scores_of(row), params_.negatives, 0.0F);
      machine_.load(block_of(params_.query, row, 1, params_.width), query);
      for (int first = 0; params_.weight<float>(row) != 0 && first < params_.negatives;
           first += kBatch)
        add_batch(row, first, query.data, softmax, sums.data);
      finish(row, query.data, softmax, sums.data);
    }
  }

  void with_shared_negatives(Range rows) const {
    SharedNegatives tiles(params_, machine_, rows.size());
    const Buffer sums(rows.size(), params_.width);
    std::vector<RunningSoftmax> softmaxes(rows.size());
    tiles.load_queries(rows);
    for (std::int64_t first = 0; first < params_.negatives; first += kSharedTile) {
      machine_.threads.check_interrupt();
      tiles.load_negatives(first);
      tiles.score();
      for (int i = 0; i < rows.size(); ++i) {
        const float kept = softmaxes[i].add(kernels_, tiles.scores[i], tiles.count);
        for (int j = 0; j < kSharedTile; ++j) tiles.scores[i][j] *= tiles.scales[j];
        for (int column = 0; kept != 1 && column < params_.width; ++column) sums[i][column] *= kept;
      }
      machine_.exact.multiply({tiles.scores.block(rows.size(), tiles.count), tiles.negatives, sums,
                               params_.width, true});
    }
    for (int i = 0; i < rows.size(); ++i)
      finish(rows.begin + i, tiles.queries[i], softmaxes[i], sums[i]);
  }

 private:
  float* scores_of(int row) const { return saved_.scores + std::int64_t{row} * params_.negatives; }

  float scale_of(float squares) const {
    return params_.norm(squares).inverse * params_.inverse_temperature.as<float>();
  }

  void add_batch(int row, int first, const float* query, RunningSoftmax& softmax,
                 float* sums) const {
    const void* addresses[kBatch];
    int places[kBatch];
    int items[kBatch];
    simd::GatheredRows batch{addresses, 0, params_.width, params_.table.dtype};
    const std::int64_t target = params_.targets[row];
    for (int j = first; j < std::min(first + kBatch, params_.negatives); ++j) {
      const int item = params_.counted(params_.negative(row, j), target);
      if (item == kNoItem) continue;
      places[batch.count] = j;
      items[batch.count] = item;
      addresses[batch.count++] = address_of(params_.table, item);
    }
    float scores[kBatch];
    float scales[kBatch];
    kernels_.score(batch, query, scores, scales);
    for (int i = 0; i < batch.count; ++i) {
      scales[i] = scale_of(scales[i]);
      scores[i] = scores[i] * scales[i] - params_.log_q_of<float>(items[i]);
      scores_of(row)[places[i]] = scores[i];
    }
    const float kept = softmax.add(kernels_, scores, batch.count);
    for (int i = 0; i < batch.count; ++i) scores[i] *= scales[i];
    kernels_.add_rows(batch, scores, kept, sums);
  }

  // `sums` has the negatives' rows, each times its scale and its term of the softmax.
  void finish(int row, const float* query, RunningSoftmax running, float* sums) const {
    float* direction = saved_.directions + std::int64_t{row} * params_.width;
    const auto weight = params_.weight<float>(row);
    if (weight == 0) {
      saved_.softmaxes[row] = {};
      params_.row_losses.as<float>()[row] = 0;
      std::fill_n(direction, params_.width, 0.0F);
      return;
    }
    const std::int64_t target = params_.targets[row];
    const Matrix& matrix = params_.positives ? params_.positives : params_.table;
    const void* address = address_of(matrix, params_.positives ? row : target);
    const simd::GatheredRows positive{&address, 1, params_.width, matrix.dtype};
    float dot = 0;
    float squares = 0;
    kernels_.score(positive, query, &dot, &squares);
    const float score = dot * scale_of(squares) - params_.log_q_of<float>(target);
    Softmax<float>& softmax = saved_.softmaxes[row];
    params_.row_losses.as<float>()[row] =
        weight * finish_softmax(score, running.maximum, static_cast<float>(running.sum), softmax);
    const float of_positive = -softmax.negatives * scale_of(squares);
    kernels_.add_rows(positive, &of_positive, softmax.factor, sums);
    std::copy_n(sums, params_.width, direction);
  }

  const LossForwardParams& params_;
  const simd::Machine& machine_;
  simd::LossKernels kernels_;
  Saved<float> saved_;
};

}  // namespace

void run(const LossForwardParams& params, Call& call) {
  simd::enqueue(call, [params](const simd::Machine& machine) {
    const Forward forward(params, machine);
    // A task loads every shared negative, which many rows pay for.
    const int task_rows = params.is_shared
                              ? std::clamp(ceil_div(params.queries, machine.threads.size()), 1, 192)
                              : 32;
    parallel_tasks(machine.threads, ceil_div(params.queries, task_rows), [&](std::int64_t task) {
      const auto first = static_cast<int>(task * task_rows);
      const Range rows{first, std::min(first + task_rows, params.queries)};
      if (params.is_shared) return forward.with_shared_negatives(rows);
      forward.with_own_negatives(rows);
    });
    params.write_totals<float>(
        sum_of(params.queries,
               [&](std::int64_t row) { return params.row_losses.as<float>()[row]; }),
        sum_of(params.queries, [&](std::int64_t row) { return params.weight<float>(row); }));
  });
}

}  // namespace hyperfuse::retrieval::cpu
