// What may name a share. A name is exact, and is only ever a key: never a path. Users are looked up
// here, which may be slow, so no lock is held around any of it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "daemon/ledger/shares.h"
#include "mtier/v1/service.pb.h"

namespace mtier::daemon {

/// Throws Failure with the reason unless a share may be published as `name`.
void CheckShareName(std::string_view name);

/// Both read NAME or USER/NAME, and throw Failure if no share could have that name. For a user that
/// does not exist, the first returns nothing and the second throws.
std::optional<ShareKey> TryResolveShare(std::string_view text, UserId caller);
ShareKey ResolveShare(std::string_view text, UserId caller);

/// Puts the owner before the names of other users' shares, looking each user up once.
class OwnerPrefixer {
 public:
  explicit OwnerPrefixer(UserId caller) : caller_(caller) {}

  void Apply(v1::Share& share);

 private:
  UserId caller_;
  std::map<UserId, std::string> users_;
};

}  // namespace mtier::daemon
