#pragma once

#include <ucp/api/ucp.h>

#include "common/wire/ucx_plugin/api.h"

namespace mtier::wire::ucx {

/// With RDMA, UCX copies smaller parts through buffers of its own.
inline constexpr size_t kZeroCopyBytes = 64 << 10;

/// UCX's devices and settings, as the wires of one network interface share them.
struct Context {
  Options options;
  ucp_context_h handle = nullptr;
  bool takes_gpu_memory = false;
  /// The largest segment of UCX's TCP transport, which aborts if a peer's is larger.
  size_t segment_bytes = 0;
  /// Null with no RDMA.
  std::unique_ptr<const Registrar> registrar;
};

/// For the interface that has `socket`'s local address. It lasts as long as the process.
/// One thread may call this at a time. Throws Failure.
const Context& ContextFor(int socket, const Options& options);

/// UCX's CUDA modules call cuInit as they load. A child that is forked after that cannot use CUDA,
/// and a CUDA_VISIBLE_DEVICES that is set after it is ignored.
void LeaveOutCuda();

}  // namespace mtier::wire::ucx
