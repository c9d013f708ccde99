// mtierctl bench: times copies between this process's host memory and each bank.
#include <algorithm>

#include "client/ctl/formatting.h"
#include "client/ctl/verbs.h"
#include "common/clock.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr uint64_t kLarge = 256 * kMiB;
constexpr uint64_t kSmall = 16 * kKiB;
constexpr uint64_t kSmallInBatch = 4096;
constexpr size_t kMinRounds = 3;
constexpr auto kMinTime = std::chrono::milliseconds(250);

struct Workload {
  uint64_t tensor_bytes = 0;
  uint64_t batch_size = 1;

  uint64_t bytes() const { return tensor_bytes * batch_size; }
};

// Unless --size is given, each takes at most half of the bank's free room, which jobs may want.
std::vector<Workload> WorkloadsFor(const BankInfo& bank, const Arguments& args) {
  const uint64_t batch_size = args.batch_size.value_or(1);
  if (args.tensor_bytes) return {{*args.tensor_bytes, batch_size}};
  const uint64_t room = std::clamp(RoundDown(bank.available_bytes / 2, kSmall), kSmall, kLarge);
  if (args.batch_size) {
    return {{std::max<uint64_t>(RoundDown(room / batch_size, MTIER_PAGE_BYTES), 1), batch_size}};
  }
  return {{room, 1}, {kSmall, std::min(kSmallInBatch, room / kSmall)}, {kSmall, 1}};
}

double MedianSeconds(decltype(mtier_write)* move, const Client& client,
                     const std::vector<mtier_span>& spans) {
  const auto once = [&] {
    const auto start = Clock::now();
    detail::Check(move(client.get(), spans.data(), spans.size(), nullptr, nullptr));
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  once();  // to warm up
  std::vector<double> rounds;
  const Deadline enough = Clock::now() + kMinTime;
  while (rounds.size() < kMinRounds || Clock::now() < enough) rounds.push_back(once());
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

// No two words are alike, so that a misplaced page shows, and no drive can compress them.
uint64_t WordAt(uint64_t index) { return (index + 1) * 0x9e3779b97f4a7c15; }

// Fills in the figures of `row`, or throws and leaves them null.
void Measure(Client& client, const BankInfo& info, const Workload& load, Json& row) {
  if (!IsReady(info)) Fail(Code::kUnavailable, "it is {}", info.state);
  const BankRef bank(static_cast<int>(info.id));
  // Unlike an allocation, this cannot overflow to another bank.
  client.Reserve(RoundUp(load.tensor_bytes, MTIER_PAGE_BYTES) * load.batch_size, bank);

  std::vector<uint64_t> words(RoundUp(load.bytes(), sizeof(uint64_t)) / sizeof(uint64_t));
  for (size_t i = 0; i < words.size(); ++i) words[i] = WordAt(i);
  const auto memory = std::as_writable_bytes(std::span(words)).first(load.bytes());
  std::vector<Block> blocks;
  std::vector<mtier_span> spans;
  for (uint64_t at = 0; at < memory.size(); at += load.tensor_bytes) {
    const Block& block = blocks.emplace_back(client.Allocate(load.tensor_bytes, bank));
    if (block.bank_id() != info.id) Fail(Code::kOutOfMemory, "another process took the room");
    spans.push_back(block.Span(&memory[at]));
  }

  const double offload = MedianSeconds(mtier_write, client, spans);
  std::ranges::fill(memory, std::byte{0});
  const double prefetch = MedianSeconds(mtier_read, client, spans);
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] != WordAt(i)) Fail(Code::kDataLoss, "what came back is not what was stored");
  }
  row["offload_seconds"] = offload;
  row["prefetch_seconds"] = prefetch;
  row["offload_bytes_per_second"] = static_cast<double>(load.bytes()) / offload;
  row["prefetch_bytes_per_second"] = static_cast<double>(load.bytes()) / prefetch;
}

std::string FormatSeconds(double seconds) {
  if (seconds < 1e-3) return fmt::format("{:.1f} us", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.1f} ms", seconds * 1e3) : fmt::format("{:.2f} s", seconds);
}

void PrintTable(const Json& rows) {
  Table table({{"BANK"},
               {"KIND"},
               {"SIZE", kRight},
               {"BATCH", kRight},
               {"OFFLOAD", kRight},
               {"TIME", kRight},
               {"PREFETCH", kRight},
               {"TIME", kRight}});
  for (const Json& row : rows) {
    std::vector<Table::Cell> cells = {row.value("bank", ""), row.value("kind", ""),
                                      FormatSize(row["size_bytes"]), row["batch_size"].dump()};
    const bool measured = row["error"].is_null();
    for (const std::string way : {"offload", "prefetch"}) {
      const Json& rate = row[way + "_bytes_per_second"];
      cells.emplace_back(measured ? fmt::format("{:.2f} GB/s", rate.get<double>() / 1e9) : "-");
      cells.emplace_back(measured ? FormatSeconds(row[way + "_seconds"]) : "-");
    }
    table.Add(std::move(cells));
  }
  table.Print();
}

}  // namespace

void Bench(Client& client, const Arguments& args) {
  const uint64_t limit = mtier_physical_memory() / 2;
  if (args.tensor_bytes > limit / args.batch_size.value_or(1)) {
    Fail(Code::kInvalidArgument,
         "cannot measure {} x {}: the limit is half of this machine's memory, {}. Give a smaller "
         "--size or --batch-size",
         args.batch_size.value_or(1), FormatSize(*args.tensor_bytes), FormatSize(limit));
  }
  const std::vector<BankInfo> banks =
      args.bank.empty() ? client.Banks() : std::vector{client.Bank(args.Bank())};
  Json rows = Json::array();
  std::string errors;
  for (const BankInfo& bank : banks) {
    if (IsRetired(bank) && args.bank.empty()) continue;
    for (const Workload& load : WorkloadsFor(bank, args)) {
      rows.push_back({{"bank", bank.name},
                      {"bank_id", bank.id},
                      {"kind", bank.kind},
                      {"size_bytes", load.tensor_bytes},
                      {"batch_size", load.batch_size}});
      for (const char* key : {"offload_seconds", "prefetch_seconds", "offload_bytes_per_second",
                              "prefetch_bytes_per_second", "error"}) {
        rows.back()[key] = nullptr;
      }
      try {
        Measure(client, bank, load, rows.back());
      } catch (const std::runtime_error& error) {
        rows.back()["error"] = error.what();
        errors += fmt::format("{}cannot measure bank {}: {}", errors.empty() ? "" : "\n",
                              Quote(bank.name), error.what());
        break;
      }
    }
    client.Trim();
  }
  args.json ? PrintJson(rows) : PrintTable(rows);
  std::fflush(stdout);
  if (!errors.empty()) throw std::runtime_error(errors);
}

}  // namespace mtier::ctl
