#include "client/ctl/figures.h"

#include <fmt/format.h>
#include <pwd.h>

#include <algorithm>

#include "client/ctl/json.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr size_t kMaxCommandShown = 48;
constexpr double kFilling = 0.75;
constexpr double kNearlyFull = 0.9;

std::string Duration(uint64_t seconds) {
  const uint64_t minutes = seconds / 60;
  const uint64_t hours = minutes / 60;
  if (minutes == 0) return fmt::format("{} s", seconds);
  if (hours == 0) return fmt::format("{} min", minutes);
  if (hours < 24) return fmt::format("{} h {} min", hours, minutes % 60);
  return fmt::format("{} d {} h", hours / 24, hours % 24);
}

}  // namespace

Table::Cell State(const BankInfo& bank) {
  if (IsReady(bank)) return {bank.state, Style::kGreen};
  return {bank.state, IsRetired(bank) ? Style::kYellow : Style::kRed};
}

Table::Cell Bar(const BankInfo& bank, size_t cells) {
  if (IsRetired(bank)) return "-";
  // A dpu bank has no capacity until its agent has been reached.
  const auto capacity = static_cast<double>(std::max<uint64_t>(bank.capacity_bytes, 1));
  const double part = std::min(1.0, static_cast<double>(bank.leased_bytes) / capacity);
  // Any use shows, and only a full bank fills the bar.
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

std::string Vitals(const DaemonInfo& daemon) {
  return fmt::format("pid {}, up {}, {}", daemon.pid, Duration(daemon.uptime_seconds),
                     Count(daemon.client_count, "client"));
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
                         {"active_bytes", holding.active_bytes},
                         {"written_bytes", holding.written_bytes},
                         {"read_bytes", holding.read_bytes}});
    }
    list.push_back({{"id", client.id},
                    {"pid", client.pid},
                    {"uid", client.uid},
                    {"job", client.job},
                    {"command", client.command},
                    {"leased_bytes", Total(client, &mtier_holding::leased_bytes)},
                    {"active_bytes", Total(client, &mtier_holding::active_bytes)},
                    {"written_bytes", Total(client, &mtier_holding::written_bytes)},
                    {"read_bytes", Total(client, &mtier_holding::read_bytes)},
                    {"banks", by_bank}});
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

}  // namespace mtier::ctl
