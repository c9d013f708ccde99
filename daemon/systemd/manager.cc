#include "daemon/systemd/manager.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "common/text.h"

namespace mtier::daemon {
namespace {

// The daemon pings this many times in each watchdog period, so that one late ping does no harm.
constexpr int kPingsPerPeriod = 4;

bool LogsToJournal() {
  struct stat stream {};
  return fstat(STDERR_FILENO, &stream) == 0 &&
         Environment("JOURNAL_STREAM") == fmt::format("{}:{}", stream.st_dev, stream.st_ino);
}

class JournalPriority final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm&,
              spdlog::memory_buf_t& line) override {
    std::string_view prefix = SD_DEBUG;
    if (message.level == spdlog::level::info) prefix = SD_INFO;
    if (message.level == spdlog::level::warn) prefix = SD_WARNING;
    if (message.level >= spdlog::level::err) prefix = SD_ERR;
    line.append(prefix.begin(), prefix.end());
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JournalPriority>();
  }
};

}  // namespace

bool IsSystemdService() {
  // systemd names the process from version 248 on.
  const std::string main = Environment("SYSTEMD_EXEC_PID");
  return !Environment("NOTIFY_SOCKET").empty() &&
         (main.empty() || main == std::to_string(getpid()));
}

std::optional<std::chrono::microseconds> WatchdogInterval() {
  uint64_t timeout = 0;
  if (sd_watchdog_enabled(0, &timeout) <= 0) return std::nullopt;
  return std::chrono::microseconds(timeout / kPingsPerPeriod + 1);
}

void SetUpLog(const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("mtierd"));
  spdlog::set_level(spdlog::level::from_str(level));
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<JournalPriority>('*').set_pattern(
      LogsToJournal() ? "%*%v" : "%Y-%m-%d %T mtierd %l: %v");
  spdlog::set_formatter(std::move(formatter));
}

}  // namespace mtier::daemon
