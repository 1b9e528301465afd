#include "support/backends.hpp"

#include "hyperfuse/retrieval.hpp"

namespace hyperfuse {
namespace {

class RetrievalBackends : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, RetrievalBackends, each_backend_and_dtype());

Input rows_of_table(Tensors& t, const Shape& sizes, std::int64_t items) {
  std::vector<std::int64_t> rows(element_count(sizes));
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = (i * i + 3 * i) % items;
  Input tensor = t.integers(rows);
  tensor.sizes = sizes;
  return tensor;
}

void run_loss(Tensors& t, DType dtype, std::int64_t width, const std::optional<Shape>& sampled) {
  constexpr std::int64_t kRows = 37;
  constexpr std::int64_t kItems = 71;
  retrieval::SampledSoftmaxLossArgs args{.query = t.normal(dtype, {kRows, width}),
                                         .table = t.normal(dtype, {kItems, width}),
                                         .targets = rows_of_table(t, {kRows}, kItems),
                                         .normalize = true,
                                         .reduction = retrieval::Reduction::none,
                                         .loss = t.result(DType::float32, {kRows})};
  if (sampled) args.sampled = rows_of_table(t, *sampled, kItems);
  if (width == 50) args.positives = t.normal(dtype, {kRows, width});
  args.saved = t.opaque(DType::float32, {saved_size(args)});
  t.run(retrieval::sampled_softmax_loss, args);
  retrieval::SampledSoftmaxLossBackwardArgs backward{
      args, t.normal_like(args.loss), read(args.saved), t.like(args.query), t.like(args.table)};
  if (args.positives) backward.grad_positives = t.like(args.query);
  t.run(retrieval::sampled_softmax_loss_backward, backward);
}

TEST_P(RetrievalBackends, Loss) {
  check([](Tensors& t, DType dtype) {
    for (const std::int64_t width : {3, 50, 264}) {
      run_loss(t, dtype, width, Shape{37, 70});
      run_loss(t, dtype, width, Shape{70});
      run_loss(t, dtype, width, std::nullopt);
    }
  });
}

TEST_P(RetrievalBackends, Searches) {
  check([](Tensors& t, DType dtype) {
    for (const std::int64_t width : {7, 64}) {
      const retrieval::SearchArgs search{t.normal(dtype, {19, width}),
                                         t.normal(dtype, {200, width}),
                                         rows_of_table(t, {19, 5}, 200)};
      t.run(retrieval::top_k,
            {search, 9, t.result(DType::float32, {19, 9}), t.result(DType::int64, {19, 9})});
      t.run(retrieval::rank, {search, rows_of_table(t, {19}, 150), t.result(DType::int64, {19})});
    }
  });
}

}  // namespace
}  // namespace hyperfuse
