// What the broker and the router both do with a share's name. Users are looked up, which may be
// slow, so no lock is held around any of it.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "daemon/ledger/shares.h"
#include "daemon/policy/access.h"
#include "daemon/policy/share_name.h"
#include "mtier/v1/service.pb.h"

namespace mtier::daemon {

/// Throws Failure unless a share may have this name, and a manifest of this size.
void CheckPublication(const std::string& name, size_t manifest_bytes);

/// Nothing if the user that it names does not exist.
std::optional<ShareKey> Resolve(const ShareName& parsed, UserId caller);
/// Reads NAME or USER/NAME. Throws Failure.
ShareKey MustResolve(const std::string& text, UserId caller);

/// In each, `text` is the name as the caller wrote it.
void RequireRightToRemove(const Access& access, const Credentials& who, const ShareKey& key,
                          const std::string& text);

[[noreturn]] void FailMissing(const std::string& text);
[[noreturn]] void FailPrivate(const std::string& text);
[[noreturn]] void FailUnusable(const std::string& text, const std::string& bank,
                               const std::string& mismatch);

/// Puts the owner before the names of other users' shares, looking each user up once.
class Qualifier {
 public:
  explicit Qualifier(UserId caller) : caller_(caller) {}

  void Qualify(v1::Share& share);

 private:
  UserId caller_;
  std::map<UserId, std::string> users_;
};

}  // namespace mtier::daemon
