// mtierctl top: frames one after another, or filling the terminal.
#include <fmt/format.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <future>

#include "client/ctl/top/frame.h"
#include "client/ctl/verbs.h"
#include "common/failure.h"
#include "common/fd.h"
#include "common/signals.h"
#include "common/threads.h"

namespace mtier::ctl {
namespace {

constexpr std::chrono::seconds kFrameTimeout{5};

int PrintFrames(Meter& meter, Clock::duration interval, uint64_t count, bool json) {
  // Rates need a reading to start from.
  Frame frame = meter.Read();
  if (frame.error) throw Error(*frame.error);
  for (uint64_t printed = 0; count == 0 || printed < count; ++printed) {
    std::this_thread::sleep_for(interval);
    frame = meter.Read();
    if (json) {
      PrintJson(Json::array({ToJson(frame)}), -1);
    } else {
      const auto lines = Render(frame, {SizeOfTerminal(STDOUT_FILENO).columns});
      fmt::print("{}{}\n", printed > 0 ? "\n" : "", fmt::join(lines, "\n"));
    }
    Flush();
  }
  if (!frame.error) return 0;
  return frame.error->status() == MTIER_UNAVAILABLE ? kNoDaemon : kFailed;
}

// On another thread, so that keys and signals work while the daemon is stuck. It ends by raising
// SIGWINCH, which has the screen drawn again.
std::future<Frame> ReadInBackground(const std::shared_ptr<Meter>& meter) {
  auto task = std::make_shared<std::packaged_task<Frame()>>([meter] { return meter->Read(); });
  std::future<Frame> frame = task->get_future();
  StartThread("mtierctl-top", [task] {
    (*task)();
    kill(getpid(), SIGWINCH);
  }).detach();
  return frame;
}

// Returns whether to go on.
bool HandleSignal(int signal, Screen& screen) {
  if (signal == SIGWINCH) return true;
  // On SIGCONT too: after a SIGSTOP, the shell has set the terminal up for itself.
  screen.Leave();
  if (signal != SIGINT && signal != SIGCONT) {
    // The signal now does what it would have done uncaught: it stops the process, or ends it.
    const sigset_t only = SignalSet({signal});
    raise(signal);
    pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
    pthread_sigmask(SIG_BLOCK, &only, nullptr);
  }
  return signal == SIGTSTP || signal == SIGCONT;
}

std::vector<std::string> Page(const std::optional<Frame>& frame, bool keys) {
  const TerminalSize size = SizeOfTerminal(STDOUT_FILENO);
  std::vector<std::string> lines;
  if (frame) lines = Render(*frame, {size.columns, size.rows - 1});
  lines.resize(size.rows);
  lines.back() = Cut(keys ? "q quits" : "Ctrl-C quits", size.columns);
  return lines;
}

int ShowLive(const std::shared_ptr<Meter>& meter, Clock::duration interval) {
  const sigset_t caught = SignalSet({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH});
  const Fd signals(signalfd(-1, &caught, SFD_CLOEXEC));
  if (!signals) FailErrno(errno, "start top");
  pthread_sigmask(SIG_BLOCK, &caught, nullptr);
  const bool keys = isatty(STDIN_FILENO) == 1;
  // So that a frame reaches the terminal in one piece, and does not flicker.
  static std::array<char, 1 << 16> buffer;
  std::setvbuf(stdout, buffer.data(), _IOFBF, buffer.size());
  Screen screen;
  std::optional<Frame> frame;
  std::future<Frame> reading;
  for (Deadline next = Clock::now();;) {
    if (reading.valid() && reading.wait_until(Deadline()) == std::future_status::ready) {
      frame = reading.get();
    }
    if (!reading.valid() && Clock::now() >= next) {
      next = Clock::now() + interval;
      reading = ReadInBackground(meter);
    }
    screen.Draw(Page(frame, keys));
    std::array<pollfd, 2> watched = {
        {{signals.get(), POLLIN, 0}, {keys && screen.entered() ? STDIN_FILENO : -1, POLLIN, 0}}};
    poll(watched.data(), watched.size(), reading.valid() ? -1 : MillisecondsUntil(next));
    // One at a time: after a stop, the key that was waiting may have gone to the shell.
    if (signalfd_siginfo info{}; watched[0].revents != 0) {
      const bool taken = read(signals.get(), &info, sizeof info) > 0;
      if (taken && !HandleSignal(static_cast<int>(info.ssi_signo), screen)) return 0;
    } else if (char key = 0; watched[1].revents != 0) {
      if (read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q') return 0;
    }
  }
}

}  // namespace

int Top(const Arguments& args) {
  const auto interval = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(args.interval_seconds));
  const auto meter = std::make_shared<Meter>(Connect(args.socket, MTIER_OBSERVER, kFrameTimeout));
  if (!args.json && !args.frame_count && Screen::Available()) return ShowLive(meter, interval);
  return PrintFrames(*meter, interval, args.frame_count.value_or(1), args.json);
}

}  // namespace mtier::ctl
