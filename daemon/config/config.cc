#include "daemon/config/config.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <filesystem>
#include <map>

#include "common/checksums.h"
#include "common/failure.h"
#include "common/places.h"
#include "common/protocol.h"
#include "common/slurm.h"
#include "common/text.h"
#include "daemon/config/accounts.h"
#include "daemon/config/toml_file.h"

namespace mtier::daemon {
namespace {

namespace fs = std::filesystem;

// What is left of sockaddr_un after "/proc/self/fd/N/" and the side socket's suffix.
constexpr size_t kMaxSocketNameBytes = 80;

std::string ReadSocket(const Setting& setting) {
  std::string path = setting.Text();
  const size_t name_bytes = path.size() - (path.rfind('/') + 1);
  if (name_bytes == 0 || path.find('\0') != std::string::npos) {
    setting.Reject(fmt::format("{} does not name a file. Write a path such as {}", Quote(path),
                               kSystemSocket));
  }
  if (name_bytes > kMaxSocketNameBytes || path.size() >= PATH_MAX) {
    setting.Reject(fmt::format("the path may have {} bytes, and its last part {}", PATH_MAX - 1,
                               kMaxSocketNameBytes));
  }
  return path;
}

// 660, "0660" and 0o660 are all the same mode.
unsigned ReadMode(const Setting& setting) {
  const std::string text = setting.Text();
  const auto mode =
      ParseNumber(text.substr(text.starts_with("0o") ? 2 : 0), setting.octal ? 10 : 8);
  if (!mode || *mode > 0777) {
    setting.Reject(fmt::format("{} is not a mode. Write it in octal: 0660", Quote(text)));
  }
  return *mode;
}

std::string ReadName(const Setting& setting, const std::vector<BankConfig>& earlier) {
  std::string name = setting.Text();
  if (name.size() > kMaxBankNameBytes || Printable(name) != name ||
      name.find_first_not_of("0123456789") == std::string::npos) {
    setting.Reject(fmt::format("{} cannot name a bank. Use 1 to {} bytes of text, not just digits",
                               Quote(name), kMaxBankNameBytes));
  }
  if (const auto other = LookUpBank(earlier, name)) {
    setting.Reject(fmt::format("bank {} is already named {}. Give each bank its own name", *other,
                               Quote(name)));
  }
  return name;
}

Group ReadGroup(const Setting& setting, std::string_view text) {
  const std::string name(Trim(text));
  const std::optional<uint32_t> gid = LookUpGroup(name);
  if (!gid) {
    setting.Reject(fmt::format(
        "there is no group {}. Give a name that getent group knows, or a gid", Quote(name)));
  }
  return {*gid, name};
}

std::vector<Group> ReadGroups(const Setting& setting) {
  std::vector<Group> groups;
  for (const std::string& item : setting.Items()) {
    if (!Trim(item).empty()) groups.push_back(ReadGroup(setting, item));
  }
  // It could mean nobody or everybody.
  if (groups.empty()) setting.Reject("names no group. Name one, or remove it to allow everyone");
  return groups;
}

// The keys of one kind, or of every kind.
std::vector<std::string_view> BankKeys(std::optional<BankKind> kind) {
  std::vector<std::string_view> keys = {"name",         "kind",       "size",  "overflow",
                                        "client_quota", "user_quota", kListKey};
  const auto add = [&](BankKind owner, std::initializer_list<std::string_view> own) {
    if (!kind || kind == owner) keys.insert(keys.end(), own);
  };
  add(BankKind::kGpu, {"device", "handle"});
  add(BankKind::kHost, {"numa_node", "huge_pages", "reserve"});
  add(BankKind::kDisk, {"path"});
  add(BankKind::kDpu, {"address", "remote_bank", "token_file", "encrypt", "transport"});
  return keys;
}

BankConfig ReadBank(const Table& table, const std::vector<BankConfig>& earlier) {
  const Setting kind = table.Get("kind", "");
  if (kind.Text().empty()) {
    // A mistyped "kind" is better reported as that than as a missing one.
    table.AllowOnly(BankKeys(std::nullopt), "a bank");
    kind.Reject("is missing. Use one of: gpu, host, disk, dpu");
  }
  BankConfig bank{.kind = static_cast<BankKind>(kind.Choice({"gpu", "host", "disk", "dpu"})),
                  .settings = table};
  table.AllowOnly(BankKeys(bank.kind), fmt::format("a {} bank", Lower(kind.Text())));
  if (earlier.size() == kMaxBanks) kind.Reject(fmt::format("more than {} banks", kMaxBanks));
  bank.name = ReadName(table.Get("name", Lower(kind.Text())), earlier);
  if (const auto groups = table.Find(kListKey)) bank.allow_groups = ReadGroups(*groups);
  return bank;
}

void LinkOverflows(std::vector<BankConfig>& banks) {
  for (uint32_t id = 0; id < banks.size(); ++id) {
    const std::optional<Setting> overflow = banks[id].settings.Find("overflow");
    if (!overflow) continue;
    banks[id].overflow = LookUpBank(banks, overflow->Text());
    if (!banks[id].overflow) {
      overflow->Reject(fmt::format("there is no bank {}. The banks are {}", Quote(overflow->Text()),
                                   ListBankNames(banks)));
    }
    // The links made so far have no cycle, so a new one passes through this bank.
    std::string path = banks[id].name;
    for (auto next = banks[id].overflow; next; next = banks[*next].overflow) {
      path += " -> " + banks[*next].name;
      if (*next == id) overflow->Reject(fmt::format("{} is a cycle. Remove one step", path));
    }
  }
}

// The directory's lock would tell too, but not to --check.
void RequireOwnDirectories(const std::vector<BankConfig>& banks) {
  std::map<std::string, std::string> users;
  for (const BankConfig& bank : banks) {
    if (bank.kind != BankKind::kDisk) continue;
    const Setting path = bank.settings.Get("path", "");
    if (const auto [user, first] = users.emplace(ReadDirectory(path), bank.name); !first) {
      path.Reject(fmt::format("bank {} is already using {}. Give each bank its own directory",
                              Quote(user->second), Quote(user->first)));
    }
  }
}

// Absolute, with links followed as far as the path exists.
fs::path Resolve(const std::string& path) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  const fs::path resolved = fs::weakly_canonical(absolute, error);
  return error ? absolute.lexically_normal() : resolved;
}

// Empty if the environment names none.
fs::path CacheDirectory() {
  const std::string of_unit = Environment("CACHE_DIRECTORY");
  if (of_unit.starts_with('/')) return of_unit.substr(0, of_unit.find(':'));
  return UserCacheDirectory();
}

std::vector<BankConfig> DefaultBanks(const std::string& socket, bool temporary) {
  fs::path directory = CacheDirectory();
  if (!directory.empty() && !temporary) {
    // One user's daemons each have their own, and find it again after a restart.
    const std::string resolved = Resolve(socket);
    directory /= fmt::format("{:016x}", Hash(resolved));
  }
  const std::string origin = "the default banks";
  BankConfig disk{.name = "disk",
                  .kind = BankKind::kDisk,
                  .settings = Table(origin),
                  .role = temporary ? BankRole::kTemporary : BankRole::kDefault};
  disk.settings.Add({"path", directory.native(),
                     directory.empty() ? "neither XDG_CACHE_HOME nor HOME is set" : origin});
  return {{.name = "host", .kind = BankKind::kHost, .overflow = 1, .settings = Table(origin)},
          disk};
}

// Each task of a Slurm step has its own temporary daemon, and a percentage is for them together.
void DivideAmongTasks(BankConfig& bank, int64_t tasks) {
  Setting size = bank.settings.Get("size", kDefaultHostSize);
  if (tasks == 1 || bank.kind != BankKind::kHost || !size.Text().ends_with('%')) return;
  constexpr uint64_t kWhole = 100'000'000;
  const uint64_t part = size.Size(kWhole) / tasks;
  size.value = fmt::format("{:f}%", 100 * static_cast<double>(part) / kWhole);
  bank.settings.Replace(std::move(size));
}

bool IsDirectoryFree(const BankConfig& disk, const std::vector<BankConfig>& banks) {
  const std::string path = disk.settings.Get("path", "").Text();
  return !path.empty() && std::ranges::none_of(banks, [&](const BankConfig& bank) {
    return bank.kind == BankKind::kDisk &&
           ReadDirectory(bank.settings.Get("path", "")) == Resolve(path);
  });
}

}  // namespace

Gids BankConfig::AllowedGids() const {
  Gids gids;
  for (const Group& group : allow_groups) gids.push_back(group.gid);
  return gids;
}

std::string DefaultSocket() {
  if (std::string named = Environment("MTIER_SOCKET"); !named.empty()) return named;
  const std::string runtime = Environment("XDG_RUNTIME_DIR");
  return geteuid() == 0 || runtime.empty() ? kSystemSocket : runtime + kUserSocketSuffix;
}

Config LoadConfig(const Flags& flags) {
  ConfigFile file;
  if (!flags.config.empty()) {
    file = ReadConfigFile(flags.config);
  } else if (access(kDefaultConfigPath, F_OK) == 0 || errno != ENOENT) {
    file = ReadConfigFile(kDefaultConfigPath);
  }
  file.top.AllowOnly({"socket", "socket_mode", "admin_group", "bank", "agent", "metrics"},
                     "the top level");

  Config config;
  config.retry_gpus = !flags.temporary && !flags.require_gpus;
  config.socket = ReadSocket(flags.socket.empty() ? file.top.Get("socket", DefaultSocket())
                                                  : Setting{"socket", flags.socket, "--socket"});
  config.socket_mode = ReadMode(flags.socket_mode.empty()
                                    ? file.top.Get("socket_mode", "0660")
                                    : Setting{"socket_mode", flags.socket_mode, "--socket-mode"});
  const std::optional<Setting> admins =
      flags.admin_group.empty() ? file.top.Find("admin_group")
                                : Setting{"admin_group", flags.admin_group, "--admin-group"};
  if (admins) config.admin_group = ReadGroup(*admins, admins->Text());
  if (!flags.banks.empty()) file.banks.clear();
  for (const std::string& spec : flags.banks) file.banks.push_back(ParseSpec(spec, "--bank"));
  for (const Table& table : file.banks) config.banks.push_back(ReadBank(table, config.banks));
  LinkOverflows(config.banks);
  RequireOwnDirectories(config.banks);
  const std::vector<BankConfig> defaults = DefaultBanks(config.socket, flags.temporary);
  if (config.banks.empty()) {
    config.banks = defaults;
  } else if (IsDirectoryFree(defaults.back(), config.banks)) {
    config.unlisted_default = defaults.back();
  }
  if (flags.temporary) {
    for (BankConfig& bank : config.banks) DivideAmongTasks(bank, SlurmTasksOnNode());
  }
  config.agent = flags.agent ? ParseSpec(*flags.agent, "--agent") : file.agent;
  if (config.agent) {
    config.agent->AllowOnly(
        {"listen", "token_file", "encrypt", "staging", "queue_depth", "workers", "chunk", "grace"},
        "the agent");
  }
  config.metrics = file.metrics;
  if (flags.metrics)
    config.metrics.emplace("--metrics").Add({"listen", *flags.metrics, "--metrics"});
  if (config.metrics) config.metrics->AllowOnly({"listen"}, "the metrics");
  return config;
}

std::string ReadDirectory(const Setting& setting) {
  const std::string path = setting.Text();
  if (path.empty()) setting.Reject("is missing. Give a directory such as /mnt/nvme/mtier");
  if (path.starts_with('~') || path.starts_with('$')) {
    setting.Reject(fmt::format("{} is not expanded here. Write the path in full", Quote(path)));
  }
  if (path.find('\0') != std::string::npos || path.size() >= PATH_MAX) {
    setting.Reject(fmt::format("{} is not a path of at most {} bytes", Quote(path), PATH_MAX - 1));
  }
  const fs::path resolved = Resolve(path);
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

std::optional<uint32_t> LookUpBank(const std::vector<BankConfig>& banks, std::string_view text) {
  const std::string wanted = Lower(Trim(text));
  for (uint32_t id = 0; id < banks.size(); ++id) {
    if (wanted == Lower(banks[id].name) || wanted == std::to_string(id)) return id;
  }
  return std::nullopt;
}

std::string ListBankNames(const std::vector<BankConfig>& banks) {
  constexpr size_t kMaxListed = 16;
  std::string list;
  for (size_t id = 0; id < banks.size(); ++id) {
    if (id == kMaxListed) return fmt::format("{} and {} more", list, banks.size() - id);
    list += fmt::format("{}{} {}", id == 0 ? "" : ", ", id, Quote(banks[id].name));
  }
  return list;
}

}  // namespace mtier::daemon
