#pragma once

#include "daemon/config/config.h"
#include "daemon/systemd/descriptor_store.h"

namespace mtier::daemon {

/// Runs the daemon until it is told to stop, or `supervisor`, unless negative, closes. Throws
/// Failure if it cannot start.
void Serve(const Config& config, const Flags& flags, DescriptorStore& store, int supervisor);

}  // namespace mtier::daemon
