#include "client/connection/agent_link.h"

#include <algorithm>
#include <thread>

#include "common/checksums.h"
#include "common/sizes.h"
#include "common/text.h"
#include "common/wire/frames.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

// Beyond the grace period, for the dial that finds the network back.
constexpr auto kRedialMargin = 2s;
// Keeps an exchange that breaks at once, every time, from spinning.
constexpr auto kPauseBeforeRetry = 20ms;
constexpr Clock::duration kFirstRedialPause = 5ms;
constexpr Clock::duration kLongestRedialPause = 250ms;
// Nothing answers a release, so only the next welcome shows whether it arrived.
constexpr size_t kRememberedReleases = 4096;
// A report is one packet, of at most 16 KiB.
constexpr size_t kMostFallbackBytes = 512;
constexpr size_t kFullReportBytes = 12 << 10;

void DropLostSegments(Arena& arena) {
  arena.banks().AbandonLost();
  arena.cache().ReleaseLater();
}

}  // namespace

// The use of one of the data connections that the agent allows.
class AgentLink::DataConnection {
 public:
  DataConnection(AgentLink& link, const v1::Ticket& ticket) : link_(link), ticket_(ticket) {
    Lock lock(link.mutex_);
    const auto depth = [&] { return std::max(link.welcome_->queue_depth(), 1U); };
    for (link.AwaitControl(lock); link.busy_.size() >= depth(); link.AwaitControl(lock)) {
      link.changed_.wait(lock);
    }
    epoch_ = link.epoch_;
    began_ = Clock::now();
    const Path path = link.paths_.For(ticket);
    auto& idle = link.idle_;
    const auto fit = std::ranges::find(idle, path, &AgentSocket::path);
    open_ = fit != idle.end();
    if (open_) {
      socket_ = std::move(*fit);
      idle.erase(fit);
    } else {
      if (link.busy_.size() + idle.size() >= depth()) idle.pop_back();
      socket_ =
          std::make_unique<AgentSocket>(link.where_, path, wire::TimeoutForGrace(link.grace_));
    }
    link.busy_.insert(socket_.get());
  }
  DataConnection(const DataConnection&) = delete;
  DataConnection& operator=(const DataConnection&) = delete;

  ~DataConnection() {
    const Lock lock(link_.mutex_);
    link_.busy_.erase(socket_.get());
    if (open_ && epoch_ == link_.epoch_) {
      link_.paths_.NoteSuccess(socket_->path());
      link_.idle_.push_back(std::move(socket_));
    }
    link_.changed_.notify_all();
  }

  /// Throws wire::Broken or UcxFailure if another connection might do better.
  void Run(const std::function<void(wire::Wire&)>& exchange) {
    try {
      if (!open_) socket_->Open(ticket_, v1::ROLE_DATA, epoch_);
      open_ = true;
      exchange(socket_->wire());
    } catch (const UcxFailure& failure) {
      // It has carried no data, so the epoch can go on.
      const Lock lock(link_.mutex_);
      link_.paths_.NoteFailure(socket_->path(), failure, began_, link_.grace_);
      throw;
    } catch (const std::exception& error) {
      const auto* failure = dynamic_cast<const Failure*>(&error);
      const bool may_pass = failure != nullptr && failure->code() == Code::kUnavailable;
      const Lock lock(link_.mutex_);
      if (may_pass && open_ && socket_->path() == Path::kRdma) {
        link_.paths_.NoteFailure(Path::kRdma, *failure, began_, link_.grace_);
      }
      link_.EndEpoch(epoch_, error.what());
      if (may_pass && dynamic_cast<const wire::Broken*>(failure) == nullptr) {
        throw wire::Broken(error.what());
      }
      throw;
    }
  }

 private:
  AgentLink& link_;
  const v1::Ticket& ticket_;
  uint64_t epoch_ = 0;
  Deadline began_;
  bool open_ = false;
  std::unique_ptr<AgentSocket> socket_;
};

AgentLink::AgentLink(const v1::Ticket& ticket, Arena& arena)
    : ticket_(ticket),
      arena_(arena),
      where_(wire::Resolve(wire::HostPort::Parse(ticket.address(), 0)).front()),
      grace_(ticket.grace_ms()),
      // The daemon has just reached the agent. If this process cannot, it most likely never will.
      give_up_(Clock::now() + wire::TimeoutForGrace(grace_) + kRedialMargin) {
  task_.Schedule();
}

AgentLink::~AgentLink() {
  Stop();
  v1::AgentRequest request;
  request.mutable_farewell();
  try {
    if (connected_) wire::Send(control_->wire(), request);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the grace period ends it all
  }
}

void AgentLink::Stop() {
  Lock lock(mutex_);
  stopping_ = true;
  if (control_ && !connected_) control_->Break();
  lock.unlock();
  task_.Stop();
}

void AgentLink::Serve() {
  if (Clock::now() < reconnect_at_) return task_.Schedule(reconnect_at_);
  try {
    if (!control_) ConnectControl();
    while (control_->wire().Await(Clock::now())) {
      const auto reply = wire::Receive<v1::AgentReply>(control_->wire());
      if (reply.has_notice()) BeginAnswer(reply.notice());
    }
    // It never waits for a transfer, which may itself be waiting for this task to connect again.
    const bool answers = answer_ && trim_is_over_();
    SendReleases();  // first, so that the space is free when the agent reads the answer
    if (answers) wire::Send(control_->wire(), *std::exchange(answer_, std::nullopt));
    task_.Schedule(answer_ ? Clock::now() + SegmentCache::kReleasePause : Deadline::max(),
                   control_->descriptor());
  } catch (const std::exception& error) {
    const Lock lock(mutex_);
    EndEpoch(control_epoch_, error.what());
    control_.reset();
    answer_.reset();  // the agent sends its notice again
    pause_ = std::clamp(2 * pause_, kFirstRedialPause, kLongestRedialPause);
    task_.Schedule(reconnect_at_ = Clock::now() + pause_);
  }
}

void AgentLink::ConnectControl() {
  Lock lock(mutex_);
  if (stopping_) throw wire::Broken("the client is closing");
  control_epoch_ = epoch_;
  control_.emplace(where_, Path::kTcp, wire::TimeoutForGrace(grace_));
  auto stale = std::exchange(idle_, {});
  lock.unlock();
  stale.clear();
  v1::AgentWelcome welcome = control_->Open(ticket_, v1::ROLE_CONTROL, control_epoch_);
  const std::set<uint64_t> alive(welcome.lease_ids().begin(), welcome.lease_ids().end());
  pause_ = {};
  lock.lock();
  grace_ = std::chrono::milliseconds(std::min(welcome.grace_ms(), kMaxGraceMs));
  welcome_ = std::move(welcome);
  // None was adopted meanwhile, since that waits for the control connection.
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
  if (lost) DropLostSegments(arena_);
  lock.lock();
  connected_ = true;
  changed_.notify_all();
}

void AgentLink::BeginAnswer(const v1::Notice& notice) {
  std::set<std::string> banks;
  Lock lock(mutex_);
  for (const auto& [lease, held] : held_) banks.insert(held.bank);
  lock.unlock();
  auto [numbers, active_bytes] = arena_.banks().NumbersAndActiveBytes(banks);
  if (notice.trim_bank_ids().empty()) numbers.clear();
  trim_is_over_ = arena_.cache().BeginTrim(numbers);
  v1::Report& report = *answer_.emplace().mutable_report();
  report.set_sequence(notice.sequence());
  report.add_holdings()->set_active_bytes(active_bytes);  // the agent takes only the total
}

// The daemon releases them too, if it lives.
void AgentLink::SendReleases() {
  Lock lock(mutex_);
  const std::set<uint64_t> leases = std::exchange(unreleased_, {});
  released_.insert(released_.end(), leases.begin(), leases.end());
  while (released_.size() > kRememberedReleases) released_.pop_front();
  lock.unlock();
  v1::AgentRequest request;
  request.mutable_release()->mutable_lease_ids()->Add(leases.begin(), leases.end());
  if (!leases.empty()) wire::Send(control_->wire(), request);
}

AgentLink::Terms AgentLink::Adopt(const v1::Ticket& ticket, const std::string& bank) {
  Lock lock(mutex_);
  banks_.insert(bank);
  // The daemon has just reached the agent, so the next dial deserves a wait.
  if (welcome_) give_up_ = std::max(give_up_, Clock::now() + kRedialMargin);
  // Now, while no tensor depends on it.
  if (const Path path = paths_.For(ticket); path != Path::kTcp && !paths_.HasWorked(path)) {
    lock.unlock();
    Use(ticket, [](wire::Wire&) {});
    lock.lock();
  }
  if (ticket.may_fall_back()) banks_on_auto_.insert(bank);
  AwaitControl(lock);
  held_[ticket.lease_id()] = {bank, welcome_->boot_id()};
  return {std::max(RoundDown(welcome_->chunk_bytes(), kPageBytes), kPageBytes),
          std::max(welcome_->queue_depth(), 1U)};
}

void AgentLink::Drop(uint64_t lease, bool for_share) {
  const Lock lock(mutex_);
  held_.erase(lease);
  published_ |= for_share;
  if (for_share) return;
  unreleased_.insert(lease);
  task_.Schedule();
}

void AgentLink::NoteLost(uint64_t lease) {
  {
    const Lock lock(mutex_);
    MarkLost(held_.at(lease));
  }
  DropLostSegments(arena_);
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

void AgentLink::ReportPaths(v1::Report& report) const {
  const Lock lock(mutex_);
  for (const std::string& bank : banks_on_auto_) {
    if (report.ByteSizeLong() > kFullReportBytes) return;
    v1::AgentPath& path = *report.add_paths();
    path.set_bank(bank);
    path.set_fallback(std::string(Prefix(paths_.fallback(), kMostFallbackBytes)));
  }
}

void AgentLink::Use(const v1::Ticket& ticket, const std::function<void(wire::Wire&)>& exchange) {
  for (std::optional<Deadline> deadline;; std::this_thread::sleep_for(kPauseBeforeRetry)) {
    const Deadline began = Clock::now();
    const bool last = deadline && began >= *deadline;
    DataConnection data(*this, ticket);
    try {
      return data.Run(exchange);
    } catch (const UcxFailure&) {
      continue;  // until the chooser gives it up
    } catch (const wire::Corrupted& corrupted) {
      Fail(Code::kDataLoss,
           "data to or from the agent at {} is damaged on the way: {}. Check the network",
           address(), corrupted.what());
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

void AgentLink::AwaitControl(Lock& lock) {
  while (!connected_) {
    if (Clock::now() >= give_up_) {
      Fail(Code::kUnavailable,
           "the agent at {} is out of reach: {}. Check that it runs, and that this process's "
           "network leads there",
           address(), last_error_);
    }
    changed_.wait_until(lock, Deadline(give_up_));
  }
}

void AgentLink::EndEpoch(uint64_t epoch, const std::string& cause) {
  if (epoch != epoch_) return;
  ++epoch_;
  last_error_ = cause;
  if (std::exchange(connected_, false)) give_up_ = Clock::now() + grace_ + kRedialMargin;
  for (const AgentSocket* socket : busy_) socket->Break();
  if (control_) control_->Break();  // which wakes the task
  changed_.notify_all();
}

}  // namespace mtier::client
