// What would change a layer's results for the items that it has seen already.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace hyperfuse::hstu {

enum class Lookahead : std::uint8_t { nothing, later_items, all_later_rows };

HF_HOST_DEVICE bool changes_cached(Lookahead lookahead, std::int64_t cached, std::int64_t rows,
                                   std::int64_t items) {
  return cached > 0 && lookahead != Lookahead::nothing &&
         (lookahead == Lookahead::later_items ? items : rows) > 0;
}

}  // namespace hyperfuse::hstu
