#pragma once

#include <ucp/api/ucp.h>

#include <string>

namespace mtier::wire::ucx {

/// UCX's devices and settings, as the wires of one network interface share them.
struct Context {
  ucp_context_h handle = nullptr;
  bool takes_gpu_memory = false;
  /// The largest segment of UCX's TCP transport, which aborts if a peer's is larger.
  size_t segment_bytes = 0;
};

/// For the interface that has `socket`'s local address. It lasts as long as the process.
/// One thread may call this at a time. Throws Failure.
const Context& ContextFor(int socket);

}  // namespace mtier::wire::ucx
