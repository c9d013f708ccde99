// The daemon's configuration, from its file and flags, checked as far as text and the list of
// groups allow. The rest (sizes, devices, nodes) is checked by each bank as it opens.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/config/settings.h"

namespace mtier::daemon {

inline constexpr char kDefaultConfigPath[] = "/etc/mtier/mtierd.toml";
inline constexpr size_t kMaxBanks = 256;

enum class BankKind { kGpu, kHost, kDisk, kDpu };

enum class BankRole {
  kConfigured,
  /// The disk bank of the default pair, in a directory named after the socket.
  kDefault,
  /// The same for a daemon that will not be started again. All such daemons of a user have one
  /// directory, in which one at a time keeps shares.
  kTemporary,
  /// No configuration has it: it stands for one that held shares before a restart.
  kAbsent,
};

struct Group {
  uint32_t gid = 0;
  std::string name;  // as it was written
};

using Gids = std::vector<uint32_t>;

struct BankConfig {
  Gids AllowedGids() const;

  std::string name;
  BankKind kind = BankKind::kHost;
  std::optional<uint32_t> overflow;  // a bank's number; never part of a cycle
  std::vector<Group> allow_groups;   // empty for everyone
  Table settings;                    // holds only keys that this kind takes
  BankRole role = BankRole::kConfigured;
};

struct Config {
  std::string socket;
  unsigned socket_mode = 0;
  std::optional<Group> admin_group;
  std::vector<BankConfig> banks;  // never empty
  /// The default disk bank, if banks were listed and none of them has its directory.
  std::optional<BankConfig> unlisted_default;
  std::optional<Table> agent;    // holds only its keys; the agent checks their values
  std::optional<Table> metrics;  // likewise
  /// Whether a gpu bank that cannot be opened is offline and retried, rather than an error.
  bool retry_gpus = false;
};

/// What the command line said. Each replaces the file's setting; banks replace all of its banks,
/// and an agent its whole [agent] table.
struct Flags {
  std::string config;
  std::string socket;
  std::string socket_mode;
  std::string admin_group;
  std::vector<std::string> banks;
  std::optional<std::string> agent;
  std::optional<std::string> metrics;
  bool temporary = false;
  bool require_gpus = false;
};

inline constexpr std::string_view kDefaultHostSize = "25%";

/// Where to listen if neither a flag nor the file says.
std::string DefaultSocket();

/// Throws Failure, naming the file and line or the flag.
Config LoadConfig(const Flags& flags);

/// A disk bank's `path`, made absolute, with no link in it and no slash at its end.
std::string ReadDirectory(const Setting& path);

/// The bank that `text` means: its number, or its name in any letter case.
std::optional<uint32_t> LookUpBank(const std::vector<BankConfig>& banks, std::string_view text);

/// `0 "ram", 1 "ssd"`.
std::string ListBankNames(const std::vector<BankConfig>& banks);

}  // namespace mtier::daemon
