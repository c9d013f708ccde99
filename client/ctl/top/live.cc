#include "client/ctl/top/live.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <memory>

#include "client/ctl/top/screen.h"
#include "client/ctl/top/view.h"
#include "common/failure.h"
#include "common/fd.h"
#include "common/signals.h"
#include "common/threads.h"

namespace mtier::ctl {
namespace {

// Reads the meter on another thread, so that keys and signals work while the daemon is stuck.
// Nobody waits for a reading that is no longer wanted.
class Reader {
 public:
  explicit Reader(Meter meter)
      : shared_(new Shared{std::move(meter), Fd(eventfd(0, EFD_CLOEXEC))}) {
    if (!shared_->done) FailErrno(errno, "start top");
  }

  /// Readable when Take has a frame.
  int fd() const { return shared_->done.get(); }
  bool busy() const { return frame_.valid(); }

  void Start() {
    const auto task = std::make_shared<std::packaged_task<Frame()>>(
        [shared = shared_] { return shared->meter.Read(); });
    frame_ = task->get_future();
    StartThread("mtierctl-top", [task, shared = shared_] {
      (*task)();
      eventfd_write(shared->done.get(), 1);
    }).detach();
  }

  Frame Take() {
    eventfd_t ignored = 0;
    eventfd_read(fd(), &ignored);
    return frame_.get();
  }

 private:
  struct Shared {
    Meter meter;
    Fd done;
  };
  std::shared_ptr<Shared> shared_;
  std::future<Frame> frame_;
};

// Lets a signal do what it would have done, had it not been caught: stop the process, or end it.
void Deliver(int signal) {
  const sigset_t only = SignalSet({signal});
  raise(signal);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  pthread_sigmask(SIG_BLOCK, &only, nullptr);
}

// Each of these two returns whether to go on.
bool TakeSignal(int signal, Screen& screen) {
  if (signal == 0 || signal == SIGWINCH) return true;
  // After SIGSTOP too, since the shell has then set the terminal up for itself.
  screen.Leave();
  if (signal != SIGINT && signal != SIGCONT) Deliver(signal);
  return signal == SIGTSTP || signal == SIGCONT;
}

bool TakeKey() {
  char key = 0;
  return read(STDIN_FILENO, &key, 1) == 1 && key != 'q' && key != 'Q';
}

std::vector<std::string> Page(const std::optional<Frame>& frame, bool keys) {
  const Extent extent = ExtentOf(STDOUT_FILENO);
  std::vector<std::string> lines;
  if (frame) lines = Render(*frame, {extent.columns, extent.rows - 1});
  lines.resize(extent.rows);
  lines.back() = Cut(keys ? "q quits" : "Ctrl-C quits", extent.columns);
  return lines;
}

}  // namespace

void ShowLive(Meter meter, Clock::duration interval) {
  const Fd signals =
      CatchSignals({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH}, "start top");
  const bool keys = isatty(STDIN_FILENO) == 1;
  Reader reader(std::move(meter));
  // So that a frame reaches the terminal in one piece, and does not flicker.
  static std::array<char, 1 << 16> buffer;
  std::setvbuf(stdout, buffer.data(), _IOFBF, buffer.size());
  Screen screen;
  std::optional<Frame> frame;
  Deadline next = Clock::now();
  while (true) {
    if (!reader.busy() && Clock::now() >= next) {
      next = Clock::now() + interval;
      reader.Start();
    }
    screen.Draw(Page(frame, keys));
    std::array<pollfd, 3> watched = {{{signals.get(), POLLIN, 0},
                                      {keys && screen.entered() ? STDIN_FILENO : -1, POLLIN, 0},
                                      {reader.fd(), POLLIN, 0}}};
    poll(watched.data(), watched.size(), reader.busy() ? -1 : MillisecondsUntil(next));
    // One at a time: after a stop, the key that was waiting may have gone to the shell.
    if (watched[0].revents != 0) {
      if (!TakeSignal(NextSignal(signals), screen)) return;
    } else if (watched[1].revents != 0) {
      if (!TakeKey()) return;
    } else if (watched[2].revents != 0) {
      frame = reader.Take();
    }
  }
}

}  // namespace mtier::ctl
