#include "daemon/policy/share_name.h"

#include "common/failure.h"
#include "common/protocol.h"
#include "common/text.h"
#include "daemon/config/accounts.h"

namespace mtier::daemon {
namespace {

void CheckText(std::string_view text, std::string_view what) {
  if (text.empty()) {
    Fail(Code::kInvalidArgument, "the {} is empty. Give 1 to {} bytes of text", what,
         kMaxShareNameBytes);
  }
  if (text.size() > kMaxShareNameBytes) {
    Fail(Code::kInvalidArgument, "the {} {} is too long: it has {} bytes. Give at most {}", what,
         Quote(text), text.size(), kMaxShareNameBytes);
  }
  if (ValidUtf8(text) != text) {
    Fail(Code::kInvalidArgument, "the {} {} is not valid UTF-8. Give it in that encoding", what,
         Quote(text));
  }
  if (Printable(text) != text) {
    Fail(Code::kInvalidArgument, "the {} {} has a control character. Leave it out", what,
         Quote(text));
  }
}

}  // namespace

void CheckShareName(std::string_view name) {
  CheckText(name, "share name");
  if (name.find('/') != std::string_view::npos) {
    Fail(Code::kInvalidArgument,
         "the share name {} has a slash, which is kept for USER/NAME. Use another character",
         Quote(name));
  }
}

std::optional<ShareKey> TryResolveShare(std::string_view text, UserId caller) {
  const size_t slash = text.find('/');
  const bool has_user = slash != std::string_view::npos;
  const std::string name(has_user ? text.substr(slash + 1) : text);
  if (has_user) CheckText(text.substr(0, slash), "USER of USER/NAME");
  CheckShareName(name);
  const auto user = has_user ? LookUpUser(std::string(text.substr(0, slash))) : caller;
  return user ? std::optional(ShareKey{*user, name}) : std::nullopt;
}

ShareKey ResolveShare(std::string_view text, UserId caller) {
  if (const std::optional<ShareKey> key = TryResolveShare(text, caller)) return *key;
  Fail(Code::kNotFound,
       "there is no share {}, since mtierd knows no user {}. Write NAME, or USER/NAME with a "
       "user's name or uid",
       Quote(text), Quote(text.substr(0, text.find('/'))));
}

void OwnerPrefixer::Apply(v1::Share& share) {
  if (share.uid() == caller_) return;
  std::string& user = users_[share.uid()];
  if (user.empty()) user = UserName(share.uid());
  share.set_name(user + "/" + share.name());
}

}  // namespace mtier::daemon
