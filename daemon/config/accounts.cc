#include "daemon/config/accounts.h"

#include <grp.h>
#include <pwd.h>

#include <cerrno>
#include <vector>

#include "common/sizes.h"
#include "common/text.h"
#include "daemon/config/settings.h"

namespace mtier::daemon {
namespace {

// A group's entry lists all its members.
constexpr size_t kMaxEntryBytes = 16 * kMiB;

template <typename Entry, typename Key, typename Field>
auto LookUp(int (*get)(Key, Entry*, char*, size_t, Entry**), Key key, const Field& field)
    -> std::optional<decltype(field(Entry()))> {
  for (size_t size = 4 * kKiB; size <= kMaxEntryBytes; size *= 4) {
    std::vector<char> strings(size);
    Entry entry{};
    Entry* found = nullptr;
    const int error = get(key, &entry, strings.data(), size, &found);
    if (found != nullptr) return field(entry);
    if (error != ERANGE) break;
  }
  return std::nullopt;
}

}  // namespace

std::optional<uint32_t> LookUpUser(const std::string& text) {
  if (const auto number = ParseNumber(text)) return number;
  if (Printable(text) != text) return std::nullopt;
  return LookUp(getpwnam_r, text.c_str(), [](const passwd& entry) { return entry.pw_uid; });
}

std::optional<uint32_t> LookUpGroup(const std::string& text) {
  if (const auto number = ParseNumber(text)) return number;
  if (Printable(text) != text) return std::nullopt;
  return LookUp(getgrnam_r, text.c_str(), [](const group& entry) { return entry.gr_gid; });
}

std::string UserName(uint32_t uid) {
  const std::string name = LookUp(getpwuid_r, uid, [](const passwd& entry) {
                             return std::string(entry.pw_name);
                           }).value_or("");
  const bool usable = !name.empty() && !ParseNumber(name) && Printable(name) == name &&
                      name.find('/') == std::string::npos;
  return usable ? name : std::to_string(uid);
}

}  // namespace mtier::daemon
