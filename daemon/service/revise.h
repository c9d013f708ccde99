// From the banks in use and a new configuration to the catalog's next revision.
#pragma once

#include "daemon/service/catalog.h"

namespace mtier::daemon {

/// Banks are matched by name. New ones are opened, and not started. Throws Failure, with the file
/// and line, for what is wrong or needs a restart.
Catalog::Revision Revise(const Catalog::Revision& now, const Config& config);

}  // namespace mtier::daemon
