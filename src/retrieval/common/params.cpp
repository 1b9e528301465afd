#include "retrieval/common/params.hpp"

#include <string>

#include "core/check.hpp"
#include "core/dtype.hpp"

namespace hyperfuse::retrieval {

Embeddings embeddings_of(const Input& query, const Input& table, Call& call) {
  const Shape& sizes = query.sizes;
  Check("query", query, query.device)
      .floating()
      .shape_if(sizes.size() == 2 && sizes[1] >= 1 && sizes[1] <= kMaxWidth,
                "[T, D] with D from 1 to 1024")
      .shape_if(sizes[0] <= kMaxCount, "[T, D] with T at most 2^30");
  const Check check("table", table, query.device);
  if (size_of(query.dtype) == 2) {
    check.dtype({query.dtype, DType::float32});
  } else {
    check.dtype({query.dtype});
  }
  check.shape_if(table.sizes.size() == 2 && table.sizes[0] <= INT32_MAX,
                 "[V, D] with V below 2^31");
  check.shape("[V, D]", {table.sizes[0], sizes[1]});
  call.run_on(query.device);
  return {.query = {call.rows(query), query.dtype},
          .table = {call.rows(table), table.dtype},
          .queries = static_cast<int>(sizes[0]),
          .items = static_cast<int>(table.sizes[0]),
          .width = static_cast<int>(sizes[1]),
          .result_dtype = query.dtype == DType::float64 ? DType::float64 : DType::float32,
          .allows_tf32 = call.allows_tf32()};
}

void reject_value(const BadValue& found) {
  using std::to_string;
  const auto kind = static_cast<Bad>(found.kind);
  if (kind == Bad::exclude_offsets) reject_offsets("exclude_offsets", "exclude", found);
  const std::string rows = "rows of the table, which has " + to_string(found.limit);
  const std::string got = to_string(found.got) + " at element " + to_string(found.index);
  if (kind == Bad::exclude) reject("exclude", "-1 or " + rows, got);
  reject(kind == Bad::target ? "targets" : "sampled", rows, got);
}

}  // namespace hyperfuse::retrieval
