#include "client/ctl/top/top.h"

#include <fmt/core.h>
#include <unistd.h>

#include <thread>

#include "client/ctl/exit_status.h"
#include "client/ctl/top/live.h"
#include "client/ctl/top/screen.h"
#include "client/ctl/top/view.h"

namespace mtier::ctl {
namespace {

int PrintFrames(Meter& meter, Clock::duration interval, uint64_t count, bool json) {
  // Rates need a reading to start from.
  Frame frame = meter.Read();
  if (!frame.daemon) throw Error(frame.status, frame.error.c_str());
  for (uint64_t printed = 0; count == 0 || printed < count; ++printed) {
    std::this_thread::sleep_for(interval);
    frame = meter.Read();
    if (json) {
      PrintJson(frame);
    } else {
      if (printed > 0) fmt::print("\n");
      for (const std::string& line : Render(frame, {ExtentOf(STDOUT_FILENO).columns})) {
        fmt::print("{}\n", line);
      }
    }
    Flush();
  }
  if (frame.daemon) return 0;
  return frame.status == MTIER_UNAVAILABLE ? kNoDaemon : kFailed;
}

}  // namespace

int Top(const std::string& socket, const TopOptions& options, bool json) {
  const auto interval = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(options.interval_seconds));
  Meter meter(socket);
  if (json || options.count || !Screen::Available()) {
    return PrintFrames(meter, interval, options.count.value_or(1), json);
  }
  ShowLive(std::move(meter), interval);
  return 0;
}

}  // namespace mtier::ctl
