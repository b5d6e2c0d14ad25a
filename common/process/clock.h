#pragma once

#include "common/base/units.h"

namespace allot {

// Monotonic, and includes suspended time, so that leases expire during a suspend. Thread-safe.
Time now();

}  // namespace allot
