#include "client/ctl/listings.h"

#include <fmt/format.h>

#include <algorithm>

#include "client/ctl/figures.h"
#include "client/ctl/json.h"
#include "client/ctl/table.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr size_t kBarCells = 20;
constexpr size_t kShortestName = 8;
constexpr size_t kShortestText = 12;

Json SharesJson(const std::vector<ShareInfo>& shares) {
  Json list = Json::array();
  for (const ShareInfo& share : shares) {
    list.push_back({{"name", share.name},
                    {"version", share.version},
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
                               {"client_count", daemon.client_count},
                               {"banks", ToJson(banks)}}}));
  }
  fmt::print("mtierd {} on {}\n{}\n\n", Printable(daemon.version), Printable(daemon.socket),
             Vitals(daemon));
  Table table({{"BANK", kRight},
               {"NAME", kLeft, kShortestName},
               {"KIND", kLeft, kUnlimited, 1},
               {"STATE"},
               {"USAGE"},
               {"LEASED", kRight},
               {"SIZE", kRight}});
  for (const BankInfo& bank : banks) {
    table.Add({std::to_string(bank.id), bank.name, bank.kind, State(bank), Bar(bank, kBarCells),
               FormatSize(bank.leased_bytes), FormatSize(bank.capacity_bytes)});
  }
  table.Print();
}

void ShowBanks(const Client& client, bool json) {
  if (json) client.Clients();  // which has them report the bytes that they have moved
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
    table.Add({std::to_string(bank.id), bank.name, bank.kind, State(bank),
               FormatSize(bank.capacity_bytes), FormatSize(bank.leased_bytes),
               FormatSize(bank.available_bytes), FormatSize(bank.peak_bytes),
               bank.overflow_bank_id ? BankName(banks, *bank.overflow_bank_id) : "-"});
    notes += fmt::format("\n{}: {}", Printable(bank.name), Printable(bank.detail));
    if (bank.reserve_bytes > 0) notes += fmt::format(", {} ready", FormatSize(bank.reserve_bytes));
    if (IsRetired(bank))
      notes += "\n  no longer configured: it grants nothing, and keeps what it holds";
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
               {"JOB", kLeft, kShortestText},
               {"BANK"},
               {"LEASED", kRight},
               {"ACTIVE", kRight},
               {"COMMAND", kLeft, kShortestText}});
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
  if (json) return Print(SharesJson(shares));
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
