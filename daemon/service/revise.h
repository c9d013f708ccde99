// From the banks in use and a new configuration to the next catalog.
#pragma once

#include "daemon/service/catalog.h"

namespace mtier::daemon {

/// Banks are matched by name. New ones are opened, and not started. Throws Failure, with the file
/// and line, for what is wrong or needs a restart.
Catalog Revise(const Catalog& now, const Config& config);

}  // namespace mtier::daemon
