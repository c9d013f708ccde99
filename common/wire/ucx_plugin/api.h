// What libmtier_ucx.so exports. Each side has its own copy of Failure, and catches the other's,
// because libstdc++ compares types by name.
#pragma once

#include <vector>

#include "common/wire/long_lived_memory.h"
#include "common/wire/ucx.h"

namespace mtier::wire::ucx {

/// Raise the last number with any change to this file, to UcxWire, Registrar or Failure.
inline constexpr char kPluginVersion[] = MTIER_VERSION "/4";

struct Options {
  UcxNeeds needs;
  std::vector<std::string> rdma_ports;
  /// The program's own, since the plug-in's copy would have an empty table.
  decltype(&LongLivedMemory::RegistrationOf) registration_of;
};

struct Plugin {
  /// First in every version.
  const char* version;
  /// Returns null once the process is exiting.
  std::unique_ptr<UcxWire> (*open)(int socket, Timeout timeout, const Options& options);
  /// Before the first `open`. It holds for every user of UCX in the process.
  void (*leave_out_cuda)();
};

}  // namespace mtier::wire::ucx

extern "C" const mtier::wire::ucx::Plugin* mtier_ucx_plugin();
