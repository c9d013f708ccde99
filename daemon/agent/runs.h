// The pages that a read or a write names, checked. Both functions throw Failure.
#pragma once

#include <cstdint>
#include <vector>

#include "mtier/v1/agent.pb.h"

namespace mtier::daemon::agent {

struct Run {
  uint64_t offset = 0;
  uint64_t length = 0;
};

/// At most `chunk`.
uint64_t TotalOf(const v1::DataRequest& request, uint64_t chunk);

/// The ranges, in a segment of `size`, with neighbours joined.
std::vector<Run> RunsOf(const v1::DataRequest& request, uint64_t size);

}  // namespace mtier::daemon::agent
