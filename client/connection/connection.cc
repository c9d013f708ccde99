#include "client/connection/connection.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>

#include "common/threads.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

// Between looks for a new daemon, which grants nothing until running clients have had one.
constexpr Clock::duration kFirstPause = 5ms;
constexpr Clock::duration kLongestPause = 100ms;
// For reporting traffic, and trying again what the daemon did not answer.
constexpr Clock::duration kTick = 1s;

Clock::duration Longer(Clock::duration pause) { return std::min(2 * pause, kLongestPause); }

}  // namespace

std::optional<Connection::Current> Connection::Peek() {
  const std::lock_guard lock(mutex_);
  if (link_) link_->Drain();
  if (link_ && link_->open()) return Current{link_, first_epoch_ + link_->reloads()};
  if (!lost_at_) lost_at_ = Clock::now();
  return std::nullopt;
}

Connection::Current Connection::Open() {
  if (std::optional<Current> current = Peek()) return *current;
  const std::unique_lock connecting(connecting_, settings_.timeout);
  if (!connecting) FailSilent();
  if (std::optional<Current> current = Peek()) return *current;

  std::shared_ptr<Link> link = Connect();
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable()) thread_ = StartThread("mtier-link", [this] { Listen(); });
  // Bank names mean something on one daemon only, so never wander to another.
  settings_.sockets = {link->path()};
  settings_.expects_daemon = !link->temporary();
  first_epoch_ = NextEpoch();
  link_ = std::move(link);
  lost_at_.reset();
  Wake();
  return {link_, first_epoch_};
}

std::shared_ptr<Link> Connection::Connect() {
  std::unique_lock lock(mutex_);
  if (!wake_) wake_ = NewEventFd("connect to mtierd");
  const bool again = link_ != nullptr;
  const uint64_t epoch = NextEpoch();
  // Closing one that has declared would look like this client's death.
  const bool resumed = unready_ && unready_->DaemonLives();
  if (!resumed) unready_ = std::make_shared<Link>(settings_.timeout, [this] { Wake(); });
  std::shared_ptr<Link> link = unready_;
  if (closing_) link->CancelCalls();
  lock.unlock();
  try {
    if (!resumed) link->Connect(settings_);
  } catch (...) {
    lock.lock();
    unready_.reset();
    throw;
  }
  if (again && !settings_.observer) {
    holdings_->Declare(link);
    handlers_.restarted(link->Call<v1::ListBanksResponse>("ListBanks", v1::ListBanksRequest()),
                        epoch);
  }
  lock.lock();
  unready_.reset();
  return link;
}

Connection::Current Connection::Get() {
  for (auto pause = kFirstPause;; pause = Longer(pause)) {
    try {
      return Open();
    } catch (const Failure& failure) {
      const std::lock_guard lock(mutex_);
      if (failure.code() != Code::kUnavailable || settings_.observer || !settings_.expects_daemon ||
          (lost_at_ && Clock::now() >= *lost_at_ + settings_.timeout)) {
        throw;
      }
    }
    std::this_thread::sleep_for(pause);
  }
}

void Connection::ReportTraffic() {
  if (!handlers_.moved()) return;
  if (const std::optional<Current> current = Peek()) current->link->Report(handlers_.report());
}

void Connection::Silence() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    if (link_) link_->CancelCalls();
    if (unready_) unready_->CancelCalls();
  }
  if (!thread_.joinable()) return;
  Wake();
  thread_.join();
}

void Connection::Wake() const { eventfd_write(wake_.get(), 1); }

void Connection::Listen() {
  std::shared_ptr<Link> link;
  for (auto pause = kFirstPause;;) {
    eventfd_t ignored = 0;
    eventfd_read(wake_.get(), &ignored);
    std::unique_lock lock(mutex_);
    if (closing_) return;
    const bool expects_daemon = settings_.expects_daemon && !settings_.observer;
    lock.unlock();
    const std::optional<Current> current = Peek();
    if (link && (!current || current->link != link)) handlers_.closed();
    link = current ? current->link : nullptr;

    int wait_ms = -1;
    try {
      if (link) {
        pause = kFirstPause;
        wait_ms = MillisecondsUntil(Clock::now() + kTick);
        Answer(link);
      } else if (expects_daemon || holdings_->Owes(nullptr)) {
        wait_ms = MillisecondsUntil(Clock::now() + std::exchange(pause, Longer(pause)));
        Open();
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Nobody here can be told. The daemon stops waiting, and asks again when it next needs to.
    }
    std::array<pollfd, 2> watched = {
        {{wake_.get(), POLLIN, 0}, {link ? link->side_socket() : -1, POLLIN, 0}}};
    poll(watched.data(), watched.size(), wait_ms);
  }
}

void Connection::Answer(const std::shared_ptr<Link>& link) {
  link->RetryReleases();
  // A lease may have been granted just as the last daemon went.
  if (holdings_->Owes(link)) holdings_->Declare(link);
  const std::optional<v1::Notice> notice = link->TakeNotice();
  if (!notice) return ReportTraffic();
  handlers_.notice(*notice);
  v1::Report report = handlers_.report();
  report.set_sequence(notice->sequence());
  link->Report(report);
}

}  // namespace mtier::client
