#include "daemon/policy/access.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "common/failure.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxGroupsListed = 8;

bool IsMember(const Credentials& who, uint32_t gid) {
  return std::ranges::find(who.groups, gid) != who.groups.end();
}

std::string List(const std::vector<Group>& groups) {
  std::string list;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (i == kMaxGroupsListed) return fmt::format("{} and {} more", list, groups.size() - i);
    list += (i == 0 ? "" : ", ") + Quote(groups[i].name);
  }
  return list;
}

}  // namespace

bool Access::Administers(const Credentials& who) const {
  return who.uid == 0 || who.uid == daemon_uid_ ||
         (config_.admin_group && IsMember(who, config_.admin_group->gid));
}

bool Access::Admits(const Credentials& who, uint32_t bank, const Gids& former) const {
  const BankConfig& config = config_.banks.at(bank);
  const Gids allowed = config.allow_groups.empty() ? former : config.AllowedGids();
  return allowed.empty() || Administers(who) ||
         std::ranges::any_of(allowed, [&](uint32_t gid) { return IsMember(who, gid); });
}

void Access::RequireAdministrator(const Credentials& who, std::string_view action) const {
  if (Administers(who)) return;
  Fail(Code::kPermission, "uid {} may not {}: that is for administrators. Run it as root{}, or {}",
       who.uid, action, daemon_uid_ == 0 ? "" : fmt::format(" or uid {}", daemon_uid_),
       config_.admin_group ? "join group " + Quote(config_.admin_group->name)
                           : "set admin_group in mtierd's configuration");
}

void Access::RequireAdmission(const Credentials& who, uint32_t bank, const Gids& former) const {
  if (Admits(who, bank, former)) return;
  if (config_.banks[bank].allow_groups.empty()) {
    Fail(
        Code::kPermission,
        "uid {} may not attach this share: it keeps the allow_groups of a bank that was renamed or "
        "removed (gids {}). Join one of them and log in again, or ask its owner to publish it "
        "again",
        who.uid, fmt::join(former, ", "));
  }
  Fail(Code::kPermission,
       "uid {} may not use bank {}: this process is in none of its allow_groups ({}). Choose "
       "another bank, or join one of them and log in again",
       who.uid, Quote(config_.banks[bank].name), List(config_.banks[bank].allow_groups));
}

}  // namespace mtier::daemon
