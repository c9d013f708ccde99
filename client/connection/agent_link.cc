// The link's leases and lanes.
#include "client/connection/agent_link.h"

#include <algorithm>

#include "common/checksums.h"
#include "common/sizes.h"
#include "common/threads.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

// Beyond the grace period, for the dial that finds the network back.
constexpr auto kSlack = 2s;
// Keeps an exchange that breaks at once, every time, from spinning.
constexpr auto kPauseBeforeRetry = 20ms;

}  // namespace

// The use of one of the lanes that the agent allows.
class AgentLink::Lane {
 public:
  Lane(AgentLink& link, const v1::Ticket& ticket) : link_(link), ticket_(ticket) {
    Lock lock(link.mutex_);
    const auto depth = [&] { return std::max(link.welcome_->queue_depth(), 1U); };
    for (link.AwaitAnchor(lock); link.busy_.size() >= depth(); link.AwaitAnchor(lock)) {
      link.changed_.wait(lock);
    }
    epoch_ = link.epoch_;
    over_ucx_ =
        ticket.transport() == v1::TRANSPORT_UCX && !(ticket.may_fall_back() && link.ucx_given_up_);
    auto& idle = link.idle_;
    const auto fit = std::ranges::find(idle, over_ucx_, &AgentSocket::over_ucx);
    open_ = fit != idle.end();
    if (open_) {
      socket_ = std::move(*fit);
      idle.erase(fit);
    } else {
      if (link.busy_.size() + idle.size() >= depth()) idle.pop_back();
      socket_ = std::make_unique<AgentSocket>(link.where_, wire::TimeoutForGrace(link.grace_));
    }
    link.busy_.insert(socket_.get());
  }
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  ~Lane() {
    const Lock lock(link_.mutex_);
    link_.busy_.erase(socket_.get());
    if (open_ && epoch_ == link_.epoch_) {
      link_.ucx_has_worked_ |= over_ucx_;
      link_.idle_.push_back(std::move(socket_));
    }
    link_.changed_.notify_all();
  }

  /// Throws wire::Broken if another lane might do better.
  void Run(const std::function<void(wire::Wire&)>& exchange) {
    try {
      if (!open_) socket_->Open(ticket_, v1::ROLE_DATA, epoch_, over_ucx_);
      open_ = true;
      exchange(socket_->wire());
    } catch (const std::exception& error) {
      const auto* failure = dynamic_cast<const Failure*>(&error);
      const Lock lock(link_.mutex_);
      const bool falls_back = over_ucx_ && ticket_.may_fall_back() && !link_.ucx_has_worked_;
      link_.ucx_given_up_ |= falls_back;
      link_.EndEpoch(epoch_, error.what());
      if (dynamic_cast<const wire::Broken*>(failure) != nullptr) throw;
      if (falls_back || (failure != nullptr && failure->code() == Code::kUnavailable)) {
        throw wire::Broken(error.what());
      }
      throw;
    }
  }

 private:
  AgentLink& link_;
  const v1::Ticket& ticket_;
  uint64_t epoch_ = 0;
  bool over_ucx_ = false;
  bool open_ = false;
  std::unique_ptr<AgentSocket> socket_;
};

AgentLink::AgentLink(const v1::Ticket& ticket, Handlers handlers)
    : ticket_(ticket),
      handlers_(std::move(handlers)),
      where_(wire::Resolve(wire::HostPort::Parse(ticket.address(), 0)).front()),
      wake_(NewEventFd("connect to an agent")),
      grace_(ticket.grace_ms()),
      // The daemon has just reached the agent. If this process cannot, it most likely never will.
      give_up_(Clock::now() + wire::TimeoutForGrace(grace_) + kSlack),
      keeper_(StartThread("mtier-anchor", [this] { Keep(); })) {
  try {
    answerer_ = StartThread("mtier-notice", [this] { Answer(); });
  } catch (...) {
    Stop();
    throw;
  }
}

AgentLink::~AgentLink() { Stop(); }

void AgentLink::Stop() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
    if (dialling_ != nullptr) dialling_->Break();
  }
  changed_.notify_all();
  noticed_.notify_all();
  Wake();
  keeper_.join();
  if (answerer_.joinable()) answerer_.join();
}

AgentLink::Terms AgentLink::Adopt(uint64_t lease, const std::string& bank) {
  Lock lock(mutex_);
  banks_.insert(bank);
  // The daemon has just reached the agent, so the next dial deserves a wait.
  if (welcome_) give_up_ = std::max(give_up_, Clock::now() + kSlack);
  AwaitAnchor(lock);
  held_[lease] = {bank, welcome_->boot_id()};
  return {std::max(RoundDown(welcome_->chunk_bytes(), kPageBytes), kPageBytes),
          std::max(welcome_->queue_depth(), 1U)};
}

void AgentLink::Drop(uint64_t lease, bool handed_over) {
  const Lock lock(mutex_);
  held_.erase(lease);
  published_ |= handed_over;
  if (handed_over) return;
  unreleased_.insert(lease);
  Wake();
}

void AgentLink::NoteLost(uint64_t lease) {
  {
    const Lock lock(mutex_);
    MarkLost(held_.at(lease));
  }
  handlers_.lost();
}

void AgentLink::MarkLost(Held& held) {
  if (!held.loss.empty()) return;
  held.loss = fmt::format(
      "the data is gone: the agent at {} {}. Store it again, or if it is a share's attach that "
      "again",
      address(),
      held.boot_id != welcome_->boot_id()
          ? "has restarted"
          : fmt::format("freed it, having lost touch for longer than its grace period of {:g} s",
                        std::chrono::duration<double>(grace_).count()));
}

std::string AgentLink::Loss(uint64_t lease) const {
  const Lock lock(mutex_);
  return held_.at(lease).loss;
}

// A bank has one holder for this client until the daemon restarts. The address would not tell,
// since banks that give one agent different names have a holder each.
bool AgentLink::IsReplacedBy(const v1::Ticket& ticket, const std::string& bank) const {
  const Lock lock(mutex_);
  return ticket.holder_id() != ticket_.holder_id() && banks_.contains(bank) && !published_;
}

void AgentLink::Use(const v1::Ticket& ticket, const std::function<void(wire::Wire&)>& exchange) {
  for (std::optional<Deadline> deadline;; std::this_thread::sleep_for(kPauseBeforeRetry)) {
    const Deadline began = Clock::now();
    const bool last = deadline && began >= *deadline;
    Lane lane(*this, ticket);
    try {
      return lane.Run(exchange);
    } catch (const wire::Corrupted& garbled) {
      Fail(Code::kDataLoss,
           "data to or from the agent at {} is damaged on the way: {}. Check the network",
           address(), garbled.what());
    } catch (const wire::Broken& broken) {
      // The agent answers, and yet this does not get through.
      if (last) {
        Fail(Code::kDataLoss,
             "data to or from the agent at {} does not arrive whole: {}. Check the network",
             address(), broken.what());
      }
      const Lock lock(mutex_);
      // The caller's further tries make that up to a grace period.
      if (!deadline) deadline = began + wire::TimeoutForGrace(grace_);
    }
  }
}

void AgentLink::AwaitAnchor(Lock& lock) {
  while (!anchored_) {
    if (Clock::now() >= give_up_) {
      Fail(Code::kUnavailable,
           "the agent at {} is out of reach: {}. Check that it runs, and that this process's "
           "network leads there",
           address(), trouble_);
    }
    changed_.wait_until(lock, Deadline(give_up_));
  }
}

void AgentLink::EndEpoch(uint64_t epoch, const std::string& cause) {
  if (epoch != epoch_) return;
  ++epoch_;
  trouble_ = cause;
  // The next anchor is sent what is unanswered.
  notice_.reset();
  report_.reset();
  if (std::exchange(anchored_, false)) give_up_ = Clock::now() + grace_ + kSlack;
  for (const AgentSocket* socket : busy_) socket->Break();
  changed_.notify_all();
  Wake();
}

}  // namespace mtier::client
