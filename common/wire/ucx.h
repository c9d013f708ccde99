// A wire over UCX, which uses RDMA where the hardware has it. The code is in a plug-in that is
// loaded on first use, so that nothing else needs libucx.
#pragma once

#include <memory>
#include <string>

#include "common/wire/wire.h"

namespace mtier::wire {

class UcxWire : public Wire {
 public:
  /// For the peer's Connect. It travels over the TCP socket.
  virtual std::string address() const = 0;
  /// Once, before any use. Both sides give the same `tag`. Throws Broken.
  virtual void Connect(const std::string& peer_address, uint64_t tag) = 0;
};

struct UcxNeeds {
  /// UCX may not use its own TCP transport.
  bool rdma = false;
  /// Parts may lie in a GPU's memory. Without this, UCX leaves CUDA alone.
  bool gpu_memory = false;
};

/// `socket` is a TCP connection to the peer, and outlives the wire. Once Connect has been called
/// nothing more travels on it, and its end, from either side, breaks the wire.
/// Throws Failure with kUnsupported, saying why, where UCX cannot be used.
std::unique_ptr<UcxWire> OpenUcxWire(int socket, Timeout timeout, UcxNeeds needs = {});

/// Whether the plug-in and UCX are installed. Loads neither.
bool HasUcx();

}  // namespace mtier::wire
