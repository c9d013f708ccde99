#include "daemon/agent/runs.h"

#include <utility>

#include "common/checksums.h"
#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"

namespace mtier::daemon::agent {

uint64_t TotalOf(const v1::DataRequest& request, uint64_t chunk) {
  uint64_t total = 0;
  for (const v1::PageRange& range : request.ranges()) {
    if (range.length() > chunk - total) {
      Fail(Code::kInvalidArgument, "the request moves more than the agent's chunk, {}. Split it",
           FormatSize(chunk));
    }
    total += range.length();
  }
  return total;
}

std::vector<Run> RunsOf(const v1::DataRequest& request, uint64_t size) {
  if (std::cmp_greater(request.ranges_size(), kMaxRanges)) {
    Fail(Code::kInvalidArgument, "the request has {} ranges, and the limit is {}. Split it",
         request.ranges_size(), kMaxRanges);
  }
  std::vector<Run> runs;
  for (const v1::PageRange& range : request.ranges()) {
    const Run run = {range.offset(), range.length()};
    if (run.offset % kPageBytes != 0 || run.length % kPageBytes != 0 || run.offset > size ||
        run.length > size - run.offset) {
      Fail(Code::kInvalidArgument,
           "{} bytes at {} are not whole pages of {} bytes inside the segment, which has {}",
           run.length, run.offset, kPageBytes, size);
    }
    if (!runs.empty() && runs.back().offset + runs.back().length == run.offset) {
      runs.back().length += run.length;
    } else if (run.length > 0) {
      runs.push_back(run);
    }
  }
  return runs;
}

}  // namespace mtier::daemon::agent
