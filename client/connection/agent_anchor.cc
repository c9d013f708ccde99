// The link's threads, which keep the anchor up and speak on it.
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "client/connection/agent_link.h"
#include "common/wire/frames.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kFirstRedialPause = 5ms;
constexpr Clock::duration kLongestRedialPause = 250ms;
// Nothing answers a release, so only the next welcome shows whether it arrived.
constexpr size_t kRememberedReleases = 4096;

v1::Report ReportOn(const std::set<std::string>& banks, const v1::Notice& notice,
                    const AgentLink::Handlers& handlers) {
  v1::Report report;
  report.set_sequence(notice.sequence());
  try {
    // The agent takes only the total.
    report.add_holdings()->set_active_bytes(
        handlers.notice(banks, !notice.trim_bank_ids().empty()));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Nobody here can be told, and the agent sends no other notice until this one is answered.
  }
  return report;
}

}  // namespace

void AgentLink::Wake() const { eventfd_write(wake_.get(), 1); }

void AgentLink::Keep() {
  Lock lock(mutex_);
  for (auto pause = kFirstRedialPause; !stopping_;
       pause = std::min(2 * pause, kLongestRedialPause)) {
    const uint64_t epoch = epoch_;
    const wire::Timeout patience = wire::TimeoutForGrace(grace_);
    auto stale = std::exchange(idle_, {});
    lock.unlock();
    stale.clear();
    std::optional<AgentSocket> anchor;
    try {
      Dial(anchor.emplace(where_, patience), epoch);
      pause = kFirstRedialPause;
      Listen(*anchor, epoch);
      lock.lock();
    } catch (const std::exception& error) {
      lock.lock();
      dialling_ = nullptr;
      EndEpoch(epoch, error.what());
    }
    anchor.reset();
    changed_.wait_for(lock, pause, [this] { return stopping_; });
  }
}

void AgentLink::Dial(AgentSocket& anchor, uint64_t epoch) {
  Lock lock(mutex_);
  if (stopping_) throw wire::Broken("the client is closing");
  dialling_ = &anchor;
  lock.unlock();
  v1::AgentWelcome welcome = anchor.Open(ticket_, v1::ROLE_CONTROL, epoch, false);
  const std::set<uint64_t> alive(welcome.lease_ids().begin(), welcome.lease_ids().end());
  lock.lock();
  dialling_ = nullptr;
  grace_ = std::chrono::milliseconds(std::min(welcome.grace_ms(), kMaxGraceMs));
  welcome_ = std::move(welcome);
  // None was adopted meanwhile, since that waits for the anchor.
  for (auto& [lease, held] : held_) {
    if (alive.contains(lease)) {
      held.boot_id = welcome_->boot_id();  // it may have been adopted just after a restart
    } else {
      MarkLost(held);
    }
  }
  for (const uint64_t lease : std::exchange(released_, {})) {
    if (alive.contains(lease)) unreleased_.insert(lease);
  }
  const bool lost =
      std::ranges::any_of(held_, [](const auto& entry) { return !entry.second.loss.empty(); });
  lock.unlock();
  // First, so that no new block is cut from what has gone.
  if (lost) handlers_.lost();
  lock.lock();
  anchored_ = true;
  changed_.notify_all();
}

void AgentLink::Listen(AgentSocket& anchor, uint64_t epoch) {
  while (true) {
    eventfd_t ignored = 0;
    eventfd_read(wake_.get(), &ignored);
    Lock lock(mutex_);
    const bool stopping = stopping_;
    if (!stopping && epoch_ != epoch) return;
    lock.unlock();
    if (stopping) {
      v1::AgentRequest request;
      request.mutable_farewell();
      return wire::Send(anchor.wire(), request);
    }
    Speak(anchor);
    std::array<pollfd, 2> watched = {{{anchor.descriptor(), POLLIN, 0}, {wake_.get(), POLLIN, 0}}};
    poll(watched.data(), watched.size(), -1);
    if (watched.front().revents == 0) continue;
    const auto reply = wire::Receive<v1::AgentReply>(anchor.wire());
    lock.lock();
    if (reply.has_notice() && epoch_ == epoch) notice_ = reply.notice();
    noticed_.notify_one();
  }
}

// Releases go first, so that the space is free when the agent reads the report. The daemon releases
// them too, if it lives.
void AgentLink::Speak(AgentSocket& anchor) {
  Lock lock(mutex_);
  const std::set<uint64_t> leases = std::exchange(unreleased_, {});
  std::optional<v1::Report> report = std::exchange(report_, {});
  released_.insert(released_.end(), leases.begin(), leases.end());
  while (released_.size() > kRememberedReleases) released_.pop_front();
  lock.unlock();
  v1::AgentRequest request;
  if (!leases.empty()) {
    request.mutable_release()->mutable_lease_ids()->Add(leases.begin(), leases.end());
    wire::Send(anchor.wire(), request);
  }
  if (report) {
    *request.mutable_report() = std::move(*report);
    wire::Send(anchor.wire(), request);
  }
}

// Trimming tells the local daemon, and waits if that is stopped. The anchor must not wait with it.
void AgentLink::Answer() {
  Lock lock(mutex_);
  while (true) {
    noticed_.wait(lock, [this] { return notice_ || stopping_; });
    if (stopping_) return;
    const v1::Notice notice = *std::exchange(notice_, {});
    const uint64_t epoch = epoch_;
    std::set<std::string> banks;
    for (const auto& [lease, held] : held_) banks.insert(held.bank);
    lock.unlock();
    v1::Report report = ReportOn(banks, notice, handlers_);
    lock.lock();
    if (epoch == epoch_) report_ = std::move(report);
    Wake();
  }
}

}  // namespace mtier::client
