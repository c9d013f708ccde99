#include "client/ctl/formatting.h"

#include <fmt/format.h>
#include <pwd.h>

#include <algorithm>

#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr size_t kMaxCommandShown = 48;
constexpr double kFilling = 0.75;
constexpr double kNearlyFull = 0.9;

std::string FormatUptime(uint64_t seconds) {
  const uint64_t minutes = seconds / 60;
  const uint64_t hours = minutes / 60;
  if (minutes == 0) return fmt::format("{} s", seconds);
  if (hours == 0) return fmt::format("{} min", minutes);
  if (hours < 24) return fmt::format("{} h {} min", hours, minutes % 60);
  return fmt::format("{} d {} h", hours / 24, hours % 24);
}

// The directories of an interpreter would crowd out what it runs.
std::string ShortCommand(std::string_view command) {
  command.remove_prefix(command.substr(0, command.find(' ')).rfind('/') + 1);
  if (command.size() <= kMaxCommandShown) return std::string(command);
  return fmt::format("{}...", Prefix(command, kMaxCommandShown - 3));
}

void AddFigures(Json& object, const mtier_holding& holding) {
  object["leased_bytes"] = holding.leased_bytes;
  object["active_bytes"] = holding.active_bytes;
  object["written_bytes"] = holding.written_bytes;
  object["read_bytes"] = holding.read_bytes;
}

}  // namespace

Table::Cell StateCell(const BankInfo& bank) {
  if (IsReady(bank)) return {bank.state, Style::kGreen};
  return {bank.state, IsRetired(bank) ? Style::kYellow : Style::kRed};
}

Table::Cell UsageBar(const BankInfo& bank, size_t cells) {
  if (IsRetired(bank)) return "-";
  // A dpu bank has no capacity until its agent has been reached.
  const auto capacity = static_cast<double>(std::max<uint64_t>(bank.capacity_bytes, 1));
  const double part = std::min(1.0, static_cast<double>(bank.leased_bytes) / capacity);
  // Any use fills at least one cell, and only a full bank fills them all.
  const size_t filled = std::max<size_t>(static_cast<size_t>(part * static_cast<double>(cells)),
                                         bank.leased_bytes > 0 ? 1 : 0);
  Style style = Style::kGreen;
  if (part >= kFilling) style = part >= kNearlyFull ? Style::kRed : Style::kYellow;
  return {fmt::format("[{:.<{}}] {:3.0f}%", std::string(filled, '#'), cells, part * 100), style};
}

std::string BankName(const std::vector<BankInfo>& banks, uint32_t id) {
  const auto bank = std::ranges::find(banks, id, &BankInfo::id);
  return bank != banks.end() ? bank->name : std::to_string(id);
}

std::string Count(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string Summary(const DaemonInfo& daemon) {
  return fmt::format("pid {}, up {}, {}", daemon.pid, FormatUptime(daemon.uptime_seconds),
                     Count(daemon.client_count, "client"));
}

std::string UserName(uint32_t uid) {
  const passwd* user = getpwuid(uid);
  return user != nullptr ? user->pw_name : std::to_string(uid);
}

mtier_holding TotalHolding(const ClientInfo& client) {
  mtier_holding total{};
  for (const mtier_holding& holding : client.holdings) {
    total.leased_bytes += holding.leased_bytes;
    total.active_bytes += holding.active_bytes;
    total.written_bytes += holding.written_bytes;
    total.read_bytes += holding.read_bytes;
  }
  return total;
}

std::vector<ClientRow> ClientRows(const std::vector<ClientInfo>& clients,
                                  const std::vector<BankInfo>& banks) {
  std::vector<ClientRow> rows;
  std::map<uint32_t, std::string> users;  // looking one up may ask a server
  for (const ClientInfo& client : clients) {
    if (!users.contains(client.uid)) users[client.uid] = UserName(client.uid);
    const auto add = [&](const std::string& bank, const mtier_holding& holding) {
      rows.push_back(
          {client.id,
           holding.bank_id,
           {std::to_string(client.pid), users[client.uid], client.job.empty() ? "-" : client.job,
            bank, FormatSize(holding.leased_bytes), FormatSize(holding.active_bytes),
            ShortCommand(client.command)}});
    };
    if (client.holdings.empty()) add("-", {});
    for (const mtier_holding& held : client.holdings) add(BankName(banks, held.bank_id), held);
  }
  return rows;
}

Json ToJson(const std::vector<ClientInfo>& clients, const std::vector<BankInfo>& banks) {
  Json list = Json::array();
  for (const ClientInfo& client : clients) {
    list.push_back({{"id", client.id},
                    {"pid", client.pid},
                    {"uid", client.uid},
                    {"job", client.job},
                    {"command", client.command}});
    AddFigures(list.back(), TotalHolding(client));
    Json& by_bank = list.back()["banks"] = Json::array();
    for (const mtier_holding& holding : client.holdings) {
      by_bank.push_back({{"id", holding.bank_id}, {"name", BankName(banks, holding.bank_id)}});
      AddFigures(by_bank.back(), holding);
    }
  }
  return list;
}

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
                    {"written_bytes", bank.written_bytes},
                    {"read_bytes", bank.read_bytes},
                    {"overflow", bank.overflow_bank_id ? Json(*bank.overflow_bank_id) : Json()},
                    {"detail", bank.detail},
                    {"fallbacks", bank.fallbacks}});
  }
  return list;
}

void PrintJson(const Json& json, int indent) {
  fmt::print("{}\n", json.dump(indent, ' ', true, Json::error_handler_t::replace));
}

}  // namespace mtier::ctl
