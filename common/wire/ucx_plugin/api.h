// What libmtier_ucx.so exports. Only plain data crosses: each side has its own hidden copy of
// Failure, so neither could catch the other's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mtier::wire::ucx {

/// Raise the last number with any change to this file.
inline constexpr char kPluginVersion[] = MTIER_VERSION "/1";

class Link;

struct Bytes {
  const void* data;
  size_t size;
};

/// Null, or why the call failed, which is good until the thread's next call.
using Error = const char*;

/// The calls are those of UcxWire. Once one on a link has failed, all do.
struct Plugin {
  /// First in every version.
  const char* version;

  Error (*open)(int socket, int64_t timeout_ms, Link** link);
  void (*close)(Link* link);
  Bytes (*address)(const Link* link);
  bool (*takes_gpu_memory)(const Link* link);
  Error (*connect)(Link* link, Bytes peer_address, uint64_t tag);
  Error (*send)(Link* link, const Bytes* parts, size_t count);
  Error (*receive)(Link* link, void* data, size_t size);
  Error (*await)(Link* link, int milliseconds, bool* came);
};

}  // namespace mtier::wire::ucx

extern "C" const mtier::wire::ucx::Plugin* mtier_ucx_plugin();
