// The link's thread, which keeps the anchor up and speaks on it.
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "client/connection/agent_link.h"
#include "common/wire/frames.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kFirstPause = 5ms;
constexpr Clock::duration kLongestPause = 250ms;

}  // namespace

void AgentLink::Wake() const { eventfd_write(wake_.get(), 1); }

void AgentLink::Keep() {
  Lock lock(mutex_);
  for (auto pause = kFirstPause; !stopping_; pause = std::min(2 * pause, kLongestPause)) {
    const uint64_t epoch = epoch_;
    const wire::Patience patience = wire::PatienceWithin(grace_);
    auto stale = std::exchange(idle_, {});
    lock.unlock();
    stale.clear();
    std::optional<AgentSocket> anchor;
    try {
      Dial(anchor.emplace(where_, patience), epoch);
      pause = kFirstPause;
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
  v1::AgentWelcome welcome = anchor.Open(ticket_, v1::ROLE_ANCHOR, epoch, false);
  const std::set<uint64_t> alive(welcome.lease_ids().begin(), welcome.lease_ids().end());
  lock.lock();
  dialling_ = nullptr;
  grace_ = std::chrono::milliseconds(std::min(welcome.grace_ms(), kMaxGraceMs));
  welcome_ = std::move(welcome);
  // None was adopted meanwhile, since that waits for the anchor.
  for (auto& [lease, held] : held_) {
    if (!alive.contains(lease)) MarkLost(held);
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
    if (Lock lock(mutex_); stopping_) {
      lock.unlock();
      v1::AgentRequest request;
      request.mutable_farewell();
      return wire::Send(anchor.wire(), request);
    } else if (epoch_ != epoch) {
      return;
    }
    SendReleases(anchor);
    std::array<pollfd, 2> watched = {{{anchor.descriptor(), POLLIN, 0}, {wake_.get(), POLLIN, 0}}};
    poll(watched.data(), watched.size(), -1);
    if (watched.front().revents == 0) continue;
    const auto reply = wire::Receive<v1::AgentReply>(anchor.wire());
    if (reply.has_notice()) Answer(anchor, reply.notice());
  }
}

void AgentLink::Answer(AgentSocket& anchor, const v1::Notice& notice) {
  if (!notice.trim_bank_ids().empty()) {
    std::set<uint32_t> banks;
    {
      const Lock lock(mutex_);
      for (const auto& [lease, held] : held_) banks.insert(held.bank_id);
    }
    handlers_.trim({banks.begin(), banks.end()});
    SendReleases(anchor);
  }
  v1::AgentRequest request;
  request.mutable_report()->set_sequence(notice.sequence());
  wire::Send(anchor.wire(), request);
}

// The daemon releases them too, if it lives. If neither gets through, they last as long as the
// link.
void AgentLink::SendReleases(AgentSocket& anchor) {
  Lock lock(mutex_);
  const std::set<uint64_t> leases = std::exchange(unreleased_, {});
  lock.unlock();
  if (leases.empty()) return;
  v1::AgentRequest request;
  request.mutable_release()->mutable_lease_ids()->Add(leases.begin(), leases.end());
  wire::Send(anchor.wire(), request);
}

}  // namespace mtier::client
