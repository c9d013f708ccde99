#include "client/ctl/top/frame.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr size_t kFigureCells = std::string_view("999.9 MiB").size();
constexpr size_t kShortestCell = 10;
constexpr size_t kShortestCommand = 20;
constexpr size_t kWideColumns = 100;
constexpr size_t kNarrowBar = 10;
constexpr size_t kWideBar = 20;

Table::Column Figure(const char* title, int drop_order = 0) {
  return {title, kRight, kUnlimited, drop_order, kFigureCells};
}

Table::Cell RateCell(const Frame& frame, const TrafficKey& key, uint64_t Traffic::*direction) {
  if (!frame.rates.contains(key)) return "-";
  const uint64_t rate = frame.rates.at(key).*direction;
  return {FormatSize(rate), rate > 0 ? Style::kCyan : Style::kPlain};
}

Table BankTable(const Frame& frame, size_t columns) {
  Table table({{"BANK", kLeft, kShortestCell},
               {"KIND", kLeft, kUnlimited, 4},
               {"USAGE", kLeft, kUnlimited, 2},
               Figure("LEASED"),
               Figure("SIZE", 3),
               Figure("WRITE/s", 1),
               Figure("READ/s", 1)});
  for (const BankInfo& bank : frame.banks) {
    const TrafficKey key = {std::nullopt, bank.id};
    const size_t bar = columns >= kWideColumns ? kWideBar : kNarrowBar;
    table.Add({bank.name, bank.kind, IsReady(bank) ? UsageBar(bank, bar) : StateCell(bank),
               FormatSize(bank.leased_bytes), FormatSize(bank.capacity_bytes),
               RateCell(frame, key, &Traffic::written), RateCell(frame, key, &Traffic::read)});
  }
  return table;
}

// The largest first.
Table ClientTable(const Frame& frame) {
  Table table({{"PID", kRight},
               {"USER", kLeft, kShortestCell, 4},
               {"JOB", kLeft, kShortestCell},
               {"BANK", kLeft, kShortestCell, 3},
               Figure("LEASED"),
               Figure("ACTIVE", 6),
               Figure("WRITE/s", 1),
               Figure("READ/s", 2),
               {"COMMAND", kLeft, kShortestCommand, 5}});
  std::vector<ClientInfo> clients = frame.clients;
  std::ranges::stable_sort(clients, std::greater(),
                           [](const ClientInfo& one) { return TotalHolding(one).leased_bytes; });
  for (auto& [client_id, bank_id, cells] : ClientRows(clients, frame.banks)) {
    cells.insert(cells.end() - 1, {RateCell(frame, {client_id, bank_id}, &Traffic::written),
                                   RateCell(frame, {client_id, bank_id}, &Traffic::read)});
    table.Add(cells);
  }
  return table;
}

// Adds the sum of the rates of `keys`.
void AddRates(Json& object, const Frame& frame, const std::vector<TrafficKey>& keys) {
  Traffic sum;
  for (const TrafficKey& key : keys) {
    const Traffic rate = frame.seconds ? frame.rates.at(key) : Traffic();
    sum = {sum.written + rate.written, sum.read + rate.read};
  }
  object["written_bytes_per_second"] = frame.seconds ? Json(sum.written) : Json();
  object["read_bytes_per_second"] = frame.seconds ? Json(sum.read) : Json();
}

}  // namespace

std::vector<std::string> Render(const Frame& frame, TerminalSize size) {
  std::vector<std::string> lines;
  const auto say = [&](const std::string& text, Style style = Style::kPlain) {
    lines.push_back(Paint(style, Cut(Printable(text), size.columns)));
  };
  const auto add = [&](const Table& table, size_t rows) {
    std::ranges::move(table.Lines({size.columns, rows}), std::back_inserter(lines));
  };
  const auto left = [&] { return size.rows - std::min(size.rows, lines.size()); };

  if (!frame.daemon) {
    say("Waiting for mtierd.", Style::kRed);
    for (const std::string& line : Wrap(Printable(frame.error->what()), size.columns)) say(line);
  } else {
    say(fmt::format("mtierd {}, {}, on {}", frame.daemon->version, Summary(*frame.daemon),
                    frame.daemon->socket));
    if (frame.restarts > 0) {
      say(fmt::format("mtierd has restarted ({}), and its counters began again.",
                      Count(frame.restarts, "time")),
          Style::kYellow);
    }
    say("");
    // On a short screen, the banks get half and whatever the clients do not need.
    const Table clients = ClientTable(frame);
    add(BankTable(frame, size.columns), left() - std::min(left() / 2, clients.rows() + 1));
    say("");
    if (frame.clients.empty()) {
      say("No client is connected.");
    } else {
      add(clients, left());
    }
  }
  if (lines.size() > size.rows) lines.resize(size.rows);
  return lines;
}

Json ToJson(const Frame& frame) {
  Json banks = ToJson(frame.banks);
  for (Json& bank : banks) AddRates(bank, frame, {TrafficKey({}, bank["id"].get<uint32_t>())});
  Json clients = ToJson(frame.clients, frame.banks);
  for (Json& client : clients) {
    std::vector<TrafficKey> all;
    for (Json& holding : client["banks"]) {
      all.emplace_back(client["id"].get<uint64_t>(), holding["id"].get<uint32_t>());
      AddRates(holding, frame, {all.back()});
    }
    AddRates(client, frame, all);
  }
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  return {{"time", time.count()},
          {"interval_seconds", frame.seconds ? Json(*frame.seconds) : Json()},
          {"boot_id", frame.daemon ? Json(frame.daemon->boot_id) : Json()},
          {"restarts", frame.restarts},
          {"error", frame.error ? Json(frame.error->what()) : Json()},
          {"banks", banks},
          {"clients", clients}};
}

}  // namespace mtier::ctl
