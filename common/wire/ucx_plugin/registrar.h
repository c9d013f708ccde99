#pragma once

#include <ucp/api/ucp.h>

#include "common/wire/long_lived_memory.h"

namespace mtier::wire::ucx {

/// Its registrations are ucp_mem_h. It must last as long as the process. It refuses to take more
/// than half of what `ulimit -l` allows, so that UCX has room for its own queues.
std::unique_ptr<const Registrar> NewRegistrar(ucp_context_h context);

}  // namespace mtier::wire::ucx
