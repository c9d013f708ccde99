#include "daemon/agent/rate_limited_log.h"

#include <spdlog/spdlog.h>

#include "common/text.h"

namespace mtier::daemon::agent {
namespace {

constexpr std::chrono::minutes kPeriod{1};
constexpr size_t kLinesPerPeriod = 10;
constexpr size_t kMaxLineBytes = 1024;

}  // namespace

void RateLimitedLog::Warn(std::string_view text) {
  const MutexLock lock(mutex_);
  if (const Deadline now = Clock::now(); now >= period_ends_) {
    if (in_period_ > kLinesPerPeriod) {
      spdlog::warn("agent: {} warnings were left out", in_period_ - kLinesPerPeriod);
    }
    period_ends_ = now + kPeriod;
    in_period_ = 0;
  }
  if (++in_period_ > kLinesPerPeriod) return;
  spdlog::warn("agent: {}{}", Printable(Prefix(text, kMaxLineBytes)),
               in_period_ == kLinesPerPeriod ? " (no more like this for up to a minute)" : "");
}

}  // namespace mtier::daemon::agent
