#pragma once

#include <memory>

#include "client/base/fork.h"
#include "client/segments/segment.h"

namespace mtier::client {

/// Maps a memfd whose pages are all present.
std::unique_ptr<Segment> MapHostSegment(std::shared_ptr<Lease> lease, uint64_t size, Access access,
                                        PrivateFd memfd);

}  // namespace mtier::client
