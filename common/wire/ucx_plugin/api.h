// What libmtier_ucx.so exports. Each side has its own copy of Failure, and catches the other's,
// because libstdc++ compares types by name.
#pragma once

#include "common/wire/ucx.h"

namespace mtier::wire::ucx {

/// Raise the last number with any change to this file, to UcxWire or to Failure.
inline constexpr char kPluginVersion[] = MTIER_VERSION "/2";

struct Plugin {
  /// First in every version.
  const char* version;
  std::unique_ptr<UcxWire> (*open)(int socket, Timeout timeout);
};

}  // namespace mtier::wire::ucx

extern "C" const mtier::wire::ucx::Plugin* mtier_ucx_plugin();
