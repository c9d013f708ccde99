// Who may do what. Plain logic, on what the kernel says of a client.
#pragma once

#include <cstdint>
#include <string_view>

#include "daemon/call/call_context.h"
#include "daemon/config/config.h"

namespace mtier::daemon {

class Access {
 public:
  /// `config` outlives it.
  Access(const Config& config, uint32_t daemon_uid) : config_(config), daemon_uid_(daemon_uid) {}

  bool Administers(const Credentials& who) const;
  /// Whether `who` may lease from the bank, and attach its shares. A share's `former` groups count
  /// where the bank has no allow_groups.
  bool Admits(const Credentials& who, uint32_t bank, const Gids& former = {}) const;

  /// Both throw Failure, saying who may. `action` is such as "resize a bank".
  void RequireAdministrator(const Credentials& who, std::string_view action) const;
  void RequireAdmission(const Credentials& who, uint32_t bank, const Gids& former = {}) const;

 private:
  const Config& config_;
  uint32_t daemon_uid_;
};

}  // namespace mtier::daemon
