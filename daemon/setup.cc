#include "daemon/setup.h"

#include <unistd.h>

#include <filesystem>

#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "daemon/agent/server.h"
#include "daemon/banks/open.h"
#include "daemon/metrics/metrics.h"
#include "daemon/service/side_server.h"

namespace mtier::daemon {

std::vector<std::string> Summary(const Catalog& catalog) {
  const Config& config = catalog.config;
  std::vector<std::string> lines;
  for (BankId id = 0; id < catalog.size(); ++id) {
    const Ledger::Limits limits = catalog.LimitsAt(id, catalog.slots[id].capacity);
    const v1::Bank bank = catalog.Describe(id, {limits});
    // Why a gpu bank is offline has been logged already.
    if (catalog.retired(id) || (bank.kind() == v1::BANK_KIND_GPU && bank.state() == "offline")) {
      lines.push_back(fmt::format("bank {} {}: {}", id, Quote(bank.name()), bank.state()));
      continue;
    }
    lines.push_back(fmt::format("bank {} {}: {} ({})", id, Quote(bank.name()),
                                FormatSize(bank.capacity_bytes()), bank.detail()));
    if (bank.has_overflow_bank_id()) {
      lines.back() += ", overflows to " + Quote(catalog.name(bank.overflow_bank_id()));
    }
    for (const auto& [key, quota] : {std::pair("client_quota", limits.client_quota),
                                     std::pair("user_quota", limits.user_quota)}) {
      if (quota == Ledger::kNoQuota) continue;
      // Where the size is an agent's to tell, a percentage cannot be worked out yet.
      const std::string written = Printable(config.banks[id].settings.Get(key, "").Text());
      lines.back() +=
          fmt::format(", {} {}", key, limits.capacity > 0 ? FormatSize(quota) : written);
    }
    const char* separator = ", allow_groups ";
    for (const Group& group : config.banks[id].allow_groups) {
      lines.back() += std::exchange(separator, " ") + Quote(group.name);
    }
    for (const std::string& fallback : bank.fallbacks()) {
      lines.push_back(fmt::format("bank {} uses {}", id, fallback));
    }
  }
  if (config.admin_group) lines.push_back("admin_group " + Quote(config.admin_group->name));
  return lines;
}

Catalog OpenCatalog(Config config, bool serving) {
  if (!serving) config.retry_gpus = false;
  std::vector<std::string> fallbacks = SideServer::Fallbacks();
  if (std::string why = DropUnusableDefault(config.banks, serving); !why.empty())
    fallbacks.push_back(why);
  Catalog catalog = Catalog::Open(std::move(config));
  catalog.fallbacks = std::move(fallbacks);
  return catalog;
}

std::optional<agent::Settings> ReadAgent(const Config& config) {
  return config.agent ? std::optional(agent::Settings::Read(config)) : std::nullopt;
}

// An agent is of use with no socket, and a user with no XDG_RUNTIME_DIR has no place for one.
bool GoesWithoutSocket(const Config& config, const Flags& flags) {
  if (!config.agent || !flags.socket.empty() || config.socket != kSystemSocket) return false;
  std::filesystem::path directory = std::filesystem::path(kSystemSocket).parent_path();
  if (access(directory.c_str(), F_OK) != 0) directory = directory.parent_path();
  return access(directory.c_str(), W_OK) != 0;
}

std::string NoSocketText() {
  return fmt::format("no socket, since this user cannot create {}. For mtierctl, give --socket",
                     Quote(kSystemSocket));
}

void Check(const Config& config, const Flags& flags) {
  const std::optional<agent::Settings> agent = ReadAgent(config);
  if (agent) agent::CheckHost(*agent);
  const auto metrics = config.metrics ? Metrics::CheckAddress(*config.metrics) : "";
  const Catalog catalog = OpenCatalog(config, false);
  for (const std::string& line : Summary(catalog)) fmt::print("{}\n", line);
  if (agent) fmt::print("agent on {} ({})\n", agent->where.Text(), agent->Summary());
  if (config.metrics) fmt::print("metrics on {}\n", metrics);
  fmt::print("{}\nThe configuration is valid.\n",
             GoesWithoutSocket(config, flags)
                 ? NoSocketText()
                 : fmt::format("socket {}, mode {:04o}", Quote(config.socket), config.socket_mode));
}

}  // namespace mtier::daemon
