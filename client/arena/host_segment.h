#pragma once

#include <memory>

#include "client/arena/segment.h"
#include "client/fork.h"

namespace mtier::client {

/// Maps a memfd whose pages are all present.
std::unique_ptr<Segment> MapHostSegment(std::shared_ptr<Lease> lease, uint64_t size, Access access,
                                        PrivateFd memfd);

}  // namespace mtier::client
