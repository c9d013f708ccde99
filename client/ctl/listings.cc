#include "client/ctl/listings.h"

#include <fmt/format.h>
#include <pwd.h>

#include <algorithm>

#include "client/ctl/json.h"
#include "client/ctl/table.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr auto kRight = Table::Align::kRight;
constexpr size_t kBarCells = 20;
constexpr size_t kMaxCommandShown = 48;

Json ToJson(const std::vector<BankInfo>& banks) {
  Json list = Json::array();
  for (const BankInfo& bank : banks) {
    list.push_back({{"id", bank.id},
                    {"name", bank.name},
                    {"kind", bank.kind},
                    {"state", bank.state},
                    {"capacity_bytes", bank.capacity_bytes},
                    {"leased_bytes", bank.leased_bytes},
                    {"available_bytes", bank.available_bytes},
                    {"peak_bytes", bank.peak_bytes},
                    {"reserve_bytes", bank.reserve_bytes},
                    {"overflow", bank.overflow_bank_id ? Json(*bank.overflow_bank_id) : Json()},
                    {"detail", bank.detail},
                    {"fallbacks", bank.fallbacks}});
  }
  return list;
}

std::string BankName(const std::vector<BankInfo>& banks, uint32_t id) {
  return id < banks.size() ? banks[id].name : std::to_string(id);
}

std::string Bar(const BankInfo& bank) {
  // A dpu bank has no capacity until its agent has been reached.
  const auto capacity = static_cast<double>(std::max<uint64_t>(bank.capacity_bytes, 1));
  const double part = std::min(1.0, static_cast<double>(bank.leased_bytes) / capacity);
  // Any use shows, and only a full bank fills the bar.
  const size_t filled =
      std::max<size_t>(static_cast<size_t>(part * kBarCells), bank.leased_bytes > 0 ? 1 : 0);
  return fmt::format("[{:.<{}}] {:3.0f}%", std::string(filled, '#'), kBarCells, part * 100);
}

std::string Duration(uint64_t seconds) {
  const uint64_t minutes = seconds / 60;
  const uint64_t hours = minutes / 60;
  if (minutes == 0) return fmt::format("{} s", seconds);
  if (hours == 0) return fmt::format("{} min", minutes);
  if (hours < 24) return fmt::format("{} h {} min", hours, minutes % 60);
  return fmt::format("{} d {} h", hours / 24, hours % 24);
}

std::string UserName(uint32_t uid) {
  const passwd* user = getpwuid(uid);
  return user != nullptr ? user->pw_name : std::to_string(uid);
}

// The directories of an interpreter would crowd out what it runs.
std::string ShortCommand(std::string_view command) {
  command.remove_prefix(command.substr(0, command.find(' ')).rfind('/') + 1);
  if (command.size() <= kMaxCommandShown) return std::string(command);
  return fmt::format("{}...", Prefix(command, kMaxCommandShown - 3));
}

uint64_t Total(const ClientInfo& client, uint64_t mtier_holding::*field) {
  uint64_t total = 0;
  for (const mtier_holding& holding : client.holdings) total += holding.*field;
  return total;
}

Json ToJson(const std::vector<ClientInfo>& clients, const std::vector<BankInfo>& banks) {
  Json list = Json::array();
  for (const ClientInfo& client : clients) {
    Json by_bank = Json::array();
    for (const mtier_holding& holding : client.holdings) {
      by_bank.push_back({{"id", holding.bank_id},
                         {"name", BankName(banks, holding.bank_id)},
                         {"leased_bytes", holding.leased_bytes},
                         {"active_bytes", holding.active_bytes}});
    }
    list.push_back({{"pid", client.pid},
                    {"uid", client.uid},
                    {"job", client.job},
                    {"command", client.command},
                    {"leased_bytes", Total(client, &mtier_holding::leased_bytes)},
                    {"active_bytes", Total(client, &mtier_holding::active_bytes)},
                    {"banks", by_bank}});
  }
  return list;
}

Json ToJson(const std::vector<ShareInfo>& shares) {
  Json list = Json::array();
  for (const ShareInfo& share : shares) {
    list.push_back({{"name", share.name},
                    {"bank", share.bank},
                    {"bank_id", share.bank_id},
                    {"size_bytes", share.size_bytes},
                    {"uid", share.uid},
                    {"readers", share.readers},
                    {"public", share.is_public},
                    {"keep", share.keep}});
  }
  return list;
}

}  // namespace

void ShowStatus(const Client& client, bool json) {
  const DaemonInfo daemon = client.Daemon();
  const std::vector<BankInfo> banks = client.Banks();
  if (json) {
    return Print(Json::array({{{"version", daemon.version},
                               {"protocol_version", daemon.protocol_version},
                               {"socket", daemon.socket},
                               {"pid", daemon.pid},
                               {"boot_id", daemon.boot_id},
                               {"uptime_seconds", daemon.uptime_seconds},
                               {"clients", daemon.client_count},
                               {"banks", ToJson(banks)}}}));
  }
  fmt::print("mtierd {} on {}\npid {}, up {}, {} client{}\n\n", Printable(daemon.version),
             Printable(daemon.socket), daemon.pid, Duration(daemon.uptime_seconds),
             daemon.client_count, daemon.client_count == 1 ? "" : "s");
  Table table({{"BANK", kRight},
               {"NAME"},
               {"KIND"},
               {"STATE"},
               {"USAGE"},
               {"LEASED", kRight},
               {"SIZE", kRight}});
  for (const BankInfo& bank : banks) {
    table.Add({std::to_string(bank.id), bank.name, bank.kind, bank.state, Bar(bank),
               FormatSize(bank.leased_bytes), FormatSize(bank.capacity_bytes)});
  }
  table.Print();
}

void ShowBanks(const Client& client, bool json) {
  const std::vector<BankInfo> banks = client.Banks();
  if (json) return Print(ToJson(banks));
  Table table({{"BANK", kRight},
               {"NAME"},
               {"KIND"},
               {"STATE"},
               {"SIZE", kRight},
               {"LEASED", kRight},
               {"AVAILABLE", kRight},
               {"PEAK", kRight},
               {"OVERFLOW"}});
  std::string notes;
  for (const BankInfo& bank : banks) {
    table.Add({std::to_string(bank.id), bank.name, bank.kind, bank.state,
               FormatSize(bank.capacity_bytes), FormatSize(bank.leased_bytes),
               FormatSize(bank.available_bytes), FormatSize(bank.peak_bytes),
               bank.overflow_bank_id ? BankName(banks, *bank.overflow_bank_id) : "-"});
    notes += fmt::format("\n{}: {}", Printable(bank.name), Printable(bank.detail));
    if (bank.reserve_bytes > 0) notes += fmt::format(", {} ready", FormatSize(bank.reserve_bytes));
    for (const std::string& fallback : bank.fallbacks) {
      notes += fmt::format("\n  fell back to {}", Printable(fallback));
    }
  }
  table.Print();
  fmt::print("{}\n", notes);
}

void ShowClients(const Client& client, bool json) {
  const std::vector<ClientInfo> clients = client.Clients();
  const std::vector<BankInfo> banks = client.Banks();
  if (json) return Print(ToJson(clients, banks));
  if (clients.empty()) return fmt::print("No client is connected.\n");
  Table table({{"PID", kRight},
               {"USER"},
               {"JOB"},
               {"BANK"},
               {"LEASED", kRight},
               {"ACTIVE", kRight},
               {"COMMAND"}});
  for (const ClientInfo& one : clients) {
    const auto add = [&](const std::string& bank, const mtier_holding& holding) {
      table.Add({std::to_string(one.pid), UserName(one.uid), one.job.empty() ? "-" : one.job, bank,
                 FormatSize(holding.leased_bytes), FormatSize(holding.active_bytes),
                 ShortCommand(one.command)});
    };
    if (one.holdings.empty()) add("-", {});
    for (const mtier_holding& holding : one.holdings)
      add(BankName(banks, holding.bank_id), holding);
  }
  table.Print();
}

void ShowShares(const Client& client, bool json) {
  std::vector<ShareInfo> shares = client.Shares();
  std::ranges::sort(shares, {}, &ShareInfo::name);
  if (json) return Print(ToJson(shares));
  if (shares.empty())
    return fmt::print("There is no share. To make one: mtierctl push FILE NAME\n");
  Table table(
      {{"NAME"}, {"USER"}, {"BANK"}, {"SIZE", kRight}, {"READERS", kRight}, {"PUBLIC"}, {"KEEP"}});
  for (const ShareInfo& share : shares) {
    table.Add({share.name, UserName(share.uid), share.bank, FormatSize(share.size_bytes),
               std::to_string(share.readers), share.is_public ? "yes" : "no",
               share.keep ? "yes" : "no"});
  }
  table.Print();
}

}  // namespace mtier::ctl
