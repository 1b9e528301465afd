#include "core/offsets.hpp"

#include <string>

#include "core/check.hpp"
#include "core/layout.hpp"

namespace hyperfuse {

void reject_offsets(std::string_view argument, std::string_view tensor, const BadValue& found) {
  using std::to_string;
  reject(argument,
         "values that never fall, from 0 to the " + to_string(found.limit) + " rows of " +
             std::string(tensor),
         to_string(found.got) + " at index " + to_string(found.index) +
             (found.got < found.other ? ", after " + to_string(found.other) : ""));
}

Integers integers_of(std::string_view argument, const std::optional<Input>& vector, Device device,
                     std::string_view axes, std::int64_t count) {
  if (!vector) return {};
  Check(argument, *vector, device).dtype({DType::int32, DType::int64}).shape(axes, {count});
  return {vector->data, stride_of(*vector, 0), vector->dtype == DType::int64};
}

int count_sequences(std::string_view argument, const Input& offsets, Device device) {
  const Shape& sizes = offsets.sizes;
  Check(argument, offsets, device)
      .shape_if(sizes.size() == 1 && sizes[0] >= 1 && sizes[0] <= kMaxCount, "[B + 1]");
  return static_cast<int>(sizes[0] - 1);
}

}  // namespace hyperfuse
