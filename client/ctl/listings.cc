// The verbs that only read. Each prints a table, or a JSON array of objects.
#include <fmt/format.h>

#include <algorithm>

#include "client/ctl/formatting.h"
#include "client/ctl/verbs.h"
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

void ShowStatus(Client& client, const Arguments& args) {
  const DaemonInfo daemon = client.Daemon();
  const std::vector<BankInfo> banks = client.Banks();
  if (args.json) {
    return PrintJson(Json::array({{{"version", daemon.version},
                                   {"protocol_version", daemon.protocol_version},
                                   {"socket", daemon.socket},
                                   {"pid", daemon.pid},
                                   {"boot_id", daemon.boot_id},
                                   {"uptime_seconds", daemon.uptime_seconds},
                                   {"client_count", daemon.client_count},
                                   {"banks", ToJson(banks)}}}));
  }
  fmt::print("mtierd {} on {}\n{}\n\n", Printable(daemon.version), Printable(daemon.socket),
             Summary(daemon));
  Table table({{"BANK", kRight},
               {"NAME", kLeft, kShortestName},
               {"KIND", kLeft, kUnlimited, 1},
               {"STATE"},
               {"USAGE"},
               {"LEASED", kRight},
               {"SIZE", kRight}});
  for (const BankInfo& bank : banks) {
    table.Add({std::to_string(bank.id), bank.name, bank.kind, StateCell(bank),
               UsageBar(bank, kBarCells), FormatSize(bank.leased_bytes),
               FormatSize(bank.capacity_bytes)});
  }
  table.Print();
}

void ShowBanks(Client& client, const Arguments& args) {
  if (args.json) client.Clients();  // has each client report the bytes that it has moved
  const std::vector<BankInfo> banks = client.Banks();
  if (args.json) return PrintJson(ToJson(banks));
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
    table.Add({std::to_string(bank.id), bank.name, bank.kind, StateCell(bank),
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

void ShowClients(Client& client, const Arguments& args) {
  const std::vector<ClientInfo> clients = client.Clients();
  const std::vector<BankInfo> banks = client.Banks();
  if (args.json) return PrintJson(ToJson(clients, banks));
  if (clients.empty()) return fmt::print("No client is connected.\n");
  Table table({{"PID", kRight},
               {"USER"},
               {"JOB", kLeft, kShortestText},
               {"BANK"},
               {"LEASED", kRight},
               {"ACTIVE", kRight},
               {"COMMAND", kLeft, kShortestText}});
  for (const ClientRow& row : ClientRows(clients, banks)) table.Add(row.cells);
  table.Print();
}

void ShowShares(Client& client, const Arguments& args) {
  std::vector<ShareInfo> shares = client.Shares();
  std::ranges::sort(shares, {}, &ShareInfo::name);
  if (args.json) return PrintJson(SharesJson(shares));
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
