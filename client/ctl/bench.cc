#include "client/ctl/bench.h"

#include <algorithm>

#include "client/ctl/figures.h"
#include "client/ctl/json.h"
#include "client/ctl/table.h"
#include "common/clock.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr uint64_t kLarge = 256 * kMiB;
constexpr uint64_t kSmall = 16 * kKiB;
constexpr uint64_t kSmallInBatch = 4096;
constexpr size_t kLeastRounds = 3;
constexpr auto kLeastTime = std::chrono::milliseconds(250);

struct Load {
  uint64_t tensor_bytes = 0;
  uint64_t batch_size = 1;

  uint64_t bytes() const { return tensor_bytes * batch_size; }
};

struct Row {
  BankInfo bank;
  Load load;
  double offload_seconds = 0;
  double prefetch_seconds = 0;
  std::string error;
};

// What is left to choose takes at most half of the bank's room, since jobs may be using it.
std::vector<Load> LoadsFor(const BankInfo& bank, const BenchOptions& options) {
  const uint64_t batch_size = options.batch_size.value_or(1);
  if (options.tensor_bytes) return {{*options.tensor_bytes, batch_size}};
  const uint64_t room = std::clamp(RoundDown(bank.available_bytes / 2, kSmall), kSmall, kLarge);
  if (options.batch_size) {
    return {{std::max<uint64_t>(RoundDown(room / batch_size, MTIER_PAGE_BYTES), 1), batch_size}};
  }
  return {{room, 1}, {kSmall, std::min(kSmallInBatch, room / kSmall)}, {kSmall, 1}};
}

void CheckOwnMemory(const BenchOptions& options) {
  const uint64_t most = mtier_physical_memory() / 2;
  const uint64_t batch_size = options.batch_size.value_or(1);
  if (options.tensor_bytes.value_or(0) <= most / batch_size) return;
  Fail(Code::kInvalidArgument,
       "cannot measure {} x {}: the limit is half of this machine's memory, {}. Give a smaller "
       "--size or --batch-size",
       batch_size, FormatSize(options.tensor_bytes.value_or(0)), FormatSize(most));
}

// The median, once warm.
double Seconds(decltype(mtier_write)* move, const Client& client,
               const std::vector<mtier_span>& spans) {
  const auto once = [&] {
    const auto start = Clock::now();
    detail::Check(move(client.get(), spans.data(), spans.size(), nullptr, nullptr));
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  once();
  std::vector<double> rounds;
  const Deadline enough = Clock::now() + kLeastTime;
  while (rounds.size() < kLeastRounds || Clock::now() < enough) rounds.push_back(once());
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

// No two words are alike, so that a misplaced page shows, and no drive can compress them.
uint64_t WordAt(uint64_t index) { return (index + 1) * 0x9e3779b97f4a7c15; }

void Measure(Client& client, Row& row) {
  if (row.bank.state != "ready") Fail(Code::kUnavailable, "it is {}", row.bank.state);
  const Load& load = row.load;
  const BankRef bank(static_cast<int>(row.bank.id));
  // Unlike an allocation, this cannot overflow to another bank.
  client.Reserve(RoundUp(load.tensor_bytes, MTIER_PAGE_BYTES) * load.batch_size, bank);

  std::vector<uint64_t> words(RoundUp(load.bytes(), sizeof(uint64_t)) / sizeof(uint64_t));
  for (size_t i = 0; i < words.size(); ++i) words[i] = WordAt(i);
  const auto memory = std::as_writable_bytes(std::span(words)).first(load.bytes());
  std::vector<Block> blocks;
  std::vector<mtier_span> spans;
  for (uint64_t at = 0; at < memory.size(); at += load.tensor_bytes) {
    const Block& block = blocks.emplace_back(client.Allocate(load.tensor_bytes, bank));
    if (block.bank_id() != row.bank.id) Fail(Code::kOutOfMemory, "another process took the room");
    spans.push_back(block.Span(&memory[at]));
  }

  row.offload_seconds = Seconds(mtier_write, client, spans);
  std::ranges::fill(memory, std::byte{0});
  row.prefetch_seconds = Seconds(mtier_read, client, spans);
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] != WordAt(i)) Fail(Code::kDataLoss, "what came back is not what was stored");
  }
}

double Rate(const Row& row, double seconds) {
  return static_cast<double>(row.load.bytes()) / seconds;
}

void PrintJson(const std::vector<Row>& rows) {
  Json list = Json::array();
  for (const Row& row : rows) {
    const auto figure = [&](double value) { return row.error.empty() ? Json(value) : Json(); };
    list.push_back({{"bank", row.bank.name},
                    {"bank_id", row.bank.id},
                    {"kind", row.bank.kind},
                    {"size_bytes", row.load.tensor_bytes},
                    {"batch_size", row.load.batch_size},
                    {"offload_seconds", figure(row.offload_seconds)},
                    {"prefetch_seconds", figure(row.prefetch_seconds)},
                    {"offload_bytes_per_second", figure(Rate(row, row.offload_seconds))},
                    {"prefetch_bytes_per_second", figure(Rate(row, row.prefetch_seconds))},
                    {"error", row.error.empty() ? Json() : Json(row.error)}});
  }
  Print(list);
}

std::string Duration(double seconds) {
  if (seconds < 1e-3) return fmt::format("{:.1f} us", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.1f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

void PrintTable(const std::vector<Row>& rows) {
  constexpr auto kRight = Table::Align::kRight;
  Table table({{"BANK"},
               {"KIND"},
               {"SIZE", kRight},
               {"BATCH", kRight},
               {"OFFLOAD", kRight},
               {"TIME", kRight},
               {"PREFETCH", kRight},
               {"TIME", kRight}});
  for (const Row& row : rows) {
    std::vector<Table::Cell> cells = {row.bank.name, row.bank.kind,
                                      FormatSize(row.load.tensor_bytes),
                                      std::to_string(row.load.batch_size)};
    for (const double seconds : {row.offload_seconds, row.prefetch_seconds}) {
      const bool measured = row.error.empty();
      cells.emplace_back(measured ? fmt::format("{:.2f} GB/s", Rate(row, seconds) / 1e9) : "-");
      cells.emplace_back(measured ? Duration(seconds) : "-");
    }
    table.Add(std::move(cells));
  }
  table.Print();
}

}  // namespace

void Bench(Client& client, const BenchOptions& options) {
  CheckOwnMemory(options);
  const std::vector<BankInfo> banks =
      options.bank.c_str() == nullptr ? client.Banks() : std::vector{client.Bank(options.bank)};
  std::vector<Row> rows;
  std::string errors;
  for (const BankInfo& bank : banks) {
    if (IsRetired(bank) && options.bank.c_str() == nullptr) continue;
    for (const Load& load : LoadsFor(bank, options)) {
      Row& row = rows.emplace_back(Row{bank, load});
      try {
        Measure(client, row);
      } catch (const std::runtime_error& error) {
        row.error = error.what();
        errors += fmt::format("{}cannot measure bank {}: {}", errors.empty() ? "" : "\n",
                              Quote(bank.name), row.error);
        break;
      }
    }
    client.Trim();
  }
  options.json ? PrintJson(rows) : PrintTable(rows);
  std::fflush(stdout);
  if (!errors.empty()) throw std::runtime_error(errors);
}

}  // namespace mtier::ctl
