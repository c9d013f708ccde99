#include "daemon/agent/settings.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "common/checksums.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "daemon/config/token.h"

namespace mtier::daemon::agent {
namespace {

constexpr uint32_t kLeastGraceMs = 1000;
// The checksums of one chunk must fit in a frame.
constexpr uint64_t kMaxChunkBytes = 128 * kMiB;
constexpr uint32_t kMaxQueueDepth = 256;
constexpr uint32_t kMaxWorkers = 1024;

std::chrono::milliseconds ReadGrace(const Setting& setting) {
  const std::string text = setting.Text();
  const char* end = text.data() + text.size();
  double number = 0;
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  const std::string unit = Lower(Trim({stop, end}));
  const double milliseconds = unit == "ms" ? number : number * 1000;
  const bool in_range = milliseconds >= kLeastGraceMs && milliseconds <= kMaxGraceMs;
  if (error != std::errc() || !(unit.empty() || unit == "s" || unit == "ms") || !in_range) {
    setting.Reject(fmt::format("{} is not a time from {} s to {} s. Write it as 30, 30s or 1500ms",
                               Quote(setting.Text()), kLeastGraceMs / 1000, kMaxGraceMs / 1000));
  }
  return std::chrono::milliseconds(std::llround(milliseconds));
}

// In whole pages, and at least one.
uint64_t ReadPages(const Setting& setting, uint64_t most) {
  const uint64_t bytes = setting.Size(std::nullopt);
  if (bytes == 0 || bytes > most) {
    setting.Reject(fmt::format("{} is out of range. Give {} to {}", Quote(setting.Text()),
                               FormatSize(kPageBytes), FormatSize(most)));
  }
  return std::max(kPageBytes, RoundDown(bytes, kPageBytes));
}

uint32_t ReadCount(const Setting& setting, uint32_t most) {
  const uint32_t count = setting.Number();
  if (count == 0 || count > most) {
    setting.Reject(fmt::format("{} is out of range. Give 1 to {}", count, most));
  }
  return count;
}

}  // namespace

Settings Settings::Read(const Config& config) {
  const Table& table = config.agent.value();
  Settings settings{.listen = table.Require(
                        "listen", fmt::format("Give this machine's address on the nodes' network "
                                              "as HOST[:PORT], or 0.0.0.0:{} for all its addresses",
                                              kAgentPort))};
  settings.where = settings.listen.Parse(
      [](std::string_view text) { return wire::HostPort::Parse(text, kAgentPort); });
  settings.token = ReadToken(table.Get("token_file", ""));
  settings.encrypt = ReadEncrypt(table);
  settings.grace = ReadGrace(table.Get("grace", "30"));
  settings.queue_depth = ReadCount(table.Get("queue_depth", "4"), kMaxQueueDepth);
  settings.workers = ReadCount(table.Get("workers", "8"), kMaxWorkers);
  settings.staging = ReadPages(table.Get("staging", "64MiB"), kMaxBytes);
  settings.chunk = static_cast<uint32_t>(
      std::min(settings.staging, ReadPages(table.Get("chunk", "2MiB"), kMaxChunkBytes)));
  if (std::ranges::none_of(config.banks, [](const BankConfig& bank) {
        return bank.kind == BankKind::kHost || bank.kind == BankKind::kDisk;
      })) {
    Fail(Code::kInvalidArgument,
         "{}: an agent serves host and disk banks, and there is none. Add one, such as --bank "
         "kind=host",
         settings.listen.origin);
  }
  return settings;
}

std::string Settings::Summary() const {
  return fmt::format("grace {:g} s, chunk {}, queue_depth {}, workers {}, staging {}, {}",
                     std::chrono::duration<double>(grace).count(), FormatSize(chunk), queue_depth,
                     workers, FormatSize(staging), encrypt ? "encrypted" : "not encrypted");
}

}  // namespace mtier::daemon::agent
