#include "daemon/policy/access.h"

#include <algorithm>

#include "common/failure.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxGroupsListed = 8;

bool IsMember(const Credentials& who, const Group& group) {
  return std::find(who.groups.begin(), who.groups.end(), group.gid) != who.groups.end();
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

Access::Access(const Config& config, uint32_t daemon_uid)
    : daemon_uid_(daemon_uid), admin_group_(config.admin_group), banks_(config.banks) {}

bool Access::Administers(const Credentials& who) const {
  return who.uid == 0 || who.uid == daemon_uid_ || (admin_group_ && IsMember(who, *admin_group_));
}

bool Access::Admits(const Credentials& who, uint32_t bank) const {
  const std::vector<Group>& allowed = banks_.at(bank).allow_groups;
  return allowed.empty() || Administers(who) ||
         std::any_of(allowed.begin(), allowed.end(),
                     [&](const Group& group) { return IsMember(who, group); });
}

void Access::RequireAdministrator(const Credentials& who, std::string_view action) const {
  if (Administers(who)) return;
  Fail(Code::kPermission, "uid {} may not {}: that is for administrators. Run it as root{}, or {}",
       who.uid, action, daemon_uid_ == 0 ? "" : fmt::format(" or uid {}", daemon_uid_),
       admin_group_ ? "join group " + Quote(admin_group_->name)
                    : "set admin_group in mtierd's configuration");
}

void Access::RequireAdmission(const Credentials& who, uint32_t bank) const {
  if (Admits(who, bank)) return;
  Fail(Code::kPermission,
       "uid {} may not use bank {}: this process is in none of its allow_groups ({}). Choose "
       "another bank, or join one of them and log in again",
       who.uid, Quote(banks_[bank].name), List(banks_[bank].allow_groups));
}

}  // namespace mtier::daemon
