#include "daemon/service/share_lookup.h"

#include "common/failure.h"
#include "common/protocol.h"
#include "common/text.h"
#include "daemon/config/accounts.h"

namespace mtier::daemon {

void CheckPublication(const std::string& name, size_t manifest_bytes) {
  CheckShareName(name);
  if (manifest_bytes > kMaxManifestBytes) {
    Fail(Code::kInvalidArgument,
         "the manifest of share {} has {} bytes, and the limit is {}. Publish it in parts",
         Quote(name), manifest_bytes, FormatSize(kMaxManifestBytes));
  }
}

std::optional<ShareKey> Resolve(const ShareName& parsed, UserId caller) {
  const std::optional<UserId> user = parsed.user.empty() ? caller : LookUpUser(parsed.user);
  return user ? std::optional(ShareKey{*user, parsed.name}) : std::nullopt;
}

ShareKey MustResolve(const std::string& text, UserId caller) {
  const ShareName parsed = ParseShareName(text);
  const std::optional<ShareKey> key = Resolve(parsed, caller);
  if (!key) {
    Fail(Code::kNotFound,
         "there is no share {}, since mtierd knows no user {}. Write NAME, or USER/NAME with a "
         "user's name or uid",
         Quote(text), Quote(parsed.user));
  }
  return *key;
}

void RequireRightToRemove(const Access& access, const Credentials& who, const ShareKey& key,
                          const std::string& text) {
  if (key.user == who.uid) return;
  access.RequireAdministrator(who, fmt::format("remove another user's share, {}", Quote(text)));
}

void FailMissing(const std::string& text) {
  Fail(Code::kNotFound,
       "there is no share {}. Publish it, or see mtierctl shares; another user's is USER/NAME",
       Quote(text));
}

void FailPrivate(const std::string& text) {
  Fail(Code::kPermission, "share {} is private to its owner. Ask them to publish it as public",
       Quote(text));
}

void FailUnusable(const std::string& text, const std::string& bank, const std::string& mismatch) {
  Fail(Code::kUnsupported,
       "share {} is in bank {}, which cannot be used: {}. Publish it in another bank", Quote(text),
       Quote(bank), mismatch);
}

void Qualifier::Qualify(v1::Share& share) {
  if (share.uid() == caller_) return;
  std::string& user = users_[share.uid()];
  if (user.empty()) user = UserName(share.uid());
  share.set_name(user + "/" + share.name());
}

}  // namespace mtier::daemon
