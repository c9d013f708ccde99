#include "client/connection/connection.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>

#include "common/threads.h"

namespace mtier::client {
namespace {

// The daemon sends no notice to a client that only reads shares, so nothing else would prompt it.
constexpr int kRetryReleasesMs = 1000;

}  // namespace

Connection::Current Connection::Get() {
  const std::lock_guard lock(mutex_);
  if (current_.link) current_.link->Drain();
  if (current_.link && current_.link->open()) return current_;

  if (!wake_) wake_ = NewEventFd("connect to mtierd");
  auto link = std::make_shared<Link>(settings_, [this] { Wake(); });
  if (!thread_.joinable()) thread_ = StartThread("mtier-link", [this] { Listen(); });
  // Bank names mean something on one daemon only, so never wander to another.
  settings_.sockets = {link->path()};
  current_ = {std::move(link), current_.epoch + 1};
  Wake();
  return current_;
}

void Connection::Silence() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    if (current_.link) current_.link->CancelCalls();
  }
  if (!thread_.joinable()) return;
  Wake();
  thread_.join();
}

void Connection::Wake() const { eventfd_write(wake_.get(), 1); }

void Connection::Listen() {
  std::shared_ptr<Link> link;
  while (true) {
    eventfd_t ignored = 0;
    eventfd_read(wake_.get(), &ignored);
    if (link && !link->open()) {
      link.reset();
      handlers_.closed();
    }
    {
      const std::lock_guard lock(mutex_);
      if (closing_) return;
      if (!link && current_.link->open()) link = current_.link;
    }
    if (link) Answer(*link);
    std::array<pollfd, 2> watched = {
        {{wake_.get(), POLLIN, 0}, {link ? link->side_socket() : -1, POLLIN, 0}}};
    poll(watched.data(), watched.size(), link && link->OwesReleases() ? kRetryReleasesMs : -1);
  }
}

void Connection::Answer(Link& link) const {
  try {
    link.Drain();
    link.RetryReleases();
    const std::optional<v1::Notice> notice = link.TakeNotice();
    if (!notice) return;
    v1::Report report =
        handlers_.notice({notice->trim_bank_ids().begin(), notice->trim_bank_ids().end()});
    report.set_sequence(notice->sequence());
    link.Report(report);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Nobody here can be told. The daemon stops waiting, and asks again when it next needs to.
  }
}

}  // namespace mtier::client
