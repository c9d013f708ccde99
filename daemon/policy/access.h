// Who may do what. Plain logic, on what the kernel says of a client.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/config/config.h"

namespace mtier::daemon {

/// As they were when the client connected.
struct Credentials {
  uint32_t uid = 0;
  std::vector<uint32_t> groups;  // the primary one too
};

class Access {
 public:
  Access(const Config& config, uint32_t daemon_uid);

  bool Administers(const Credentials& who) const;
  /// Whether `who` may lease from the bank, and attach its shares. A share's `former` groups count
  /// where the bank has no allow_groups.
  bool Admits(const Credentials& who, uint32_t bank, const Gids& former = {}) const;

  /// Both throw Failure, saying who may. `action` is such as "resize a bank".
  void RequireAdministrator(const Credentials& who, std::string_view action) const;
  void RequireAdmission(const Credentials& who, uint32_t bank, const Gids& former = {}) const;

 private:
  uint32_t daemon_uid_;
  std::optional<Group> admin_group_;
  std::vector<BankConfig> banks_;
};

}  // namespace mtier::daemon
