#include "daemon/banks/bank.h"

#include "common/failure.h"
#include "common/sizes.h"

namespace mtier::daemon {

v1::Share Segment::PublishAtAgent(const CallContext&, const v1::PublishRequest&) {
  Fail(Code::kInternal, "the segment is not at an agent");
}

uint64_t ReadCapacity(const Setting& size, uint64_t granularity, uint64_t most,
                      std::string_view what) {
  if (size.Text().empty()) size.Reject("is missing. Give one such as 8GiB or 25%");
  const uint64_t bytes = size.Size(most);
  if (bytes < granularity) {
    size.Reject(fmt::format("{} is less than the smallest segment, {}. Is the unit missing?",
                            FormatSize(bytes), FormatSize(granularity)));
  }
  if (bytes > most) {
    size.Reject(fmt::format("{} is more than the {} {}. Make the bank smaller", FormatSize(bytes),
                            FormatSize(most), what));
  }
  return RoundDown(bytes, granularity);
}

}  // namespace mtier::daemon
