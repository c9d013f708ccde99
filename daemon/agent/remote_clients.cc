#include "daemon/agent/remote_clients.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>

#include "common/threads.h"

namespace mtier::daemon::agent {
namespace {

// Beyond the grace period, for a holder to see that a cut is over and to connect again.
constexpr std::chrono::seconds kTimeToReturn{2};

[[noreturn]] void FailSuperseded() {
  Fail(Code::kUnavailable, "a later connection of this client has taken this one's place");
}

}  // namespace

bool RemoteClientTable::Holder::Anchored() const {
  return std::ranges::any_of(
      links, [](const Connection* link) { return link->role_ == v1::ROLE_CONTROL; });
}

void RemoteClientTable::Holder::RingAnchors() const {
  for (const Connection* link : links) {
    if (link->bell_) eventfd_write(link->bell(), 1);
  }
}

RemoteClientTable::Connection::Connection(RemoteClientTable& holders, const v1::AgentHello& hello,
                                          int socket)
    : holders_(holders),
      holder_id_(hello.holder_id()),
      socket_(socket),
      role_(hello.role()),
      epoch_(hello.epoch()) {
  if (role_ == v1::ROLE_CONTROL) {
    bell_.Reset(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!bell_) Fail(Code::kUnavailable, "the agent cannot take an anchor: {}", ErrnoText(errno));
  }
  Lock lock(holders.mutex_);
  holder_ = &holders.FindOrMake(holder_id_);
  if (epoch_ < holder_->epoch) FailSuperseded();
  holder_->epoch = epoch_;
  Supersede();
  holder_->links.push_back(this);
  while (std::ranges::any_of(holder_->links, &Connection::cut_)) {
    if (cut_ || HasEnded(socket_)) {
      Leave();
      FailSuperseded();
    }
    holders.link_left_.wait_for(lock, kWaitSlice);
  }
}

RemoteClientTable::Connection::~Connection() {
  const Lock lock(holders_.mutex_);
  Leave();
}

void RemoteClientTable::Connection::Supersede() {
  const auto cut = [](Connection* link) {
    link->cut_ = true;
    ShutDown(link->socket_);
  };
  std::vector<Connection*> rivals;
  for (Connection* link : holder_->links) {
    if (link->epoch_ < epoch_) cut(link);
    if (!link->cut_ && link->role_ == role_) rivals.push_back(link);
  }
  if (rivals.size() < (role_ == v1::ROLE_DATA ? holders_.settings_.queue_depth : kMaxAnchors)) {
    return;
  }
  // The holder has closed one, though word of that may never come. RefusalOf would lock it out.
  cut(std::ranges::min(rivals, {}, [](const Connection* link) {
    return HasEnded(link->socket_) ? Deadline::min() : link->heard_.load();
  }));
}

void RemoteClientTable::Connection::Leave() {
  holder_->links.remove(this);
  // With no tenancy, what is kept for a while is the epoch.
  if (role_ == v1::ROLE_CONTROL || !holder_->tenancy) holders_.StartGrace(*holder_);
  holders_.link_left_.notify_all();
}

std::shared_ptr<Tenancy> RemoteClientTable::Connection::tenancy() const {
  const Lock lock(holders_.mutex_);
  return holder_->tenancy;
}

std::atomic<uint64_t>& RemoteClientTable::Connection::stalls() const { return holder_->stalls; }

RemoteClientTable::ActiveCall::ActiveCall(RemoteClientTable& holders, const std::string& id,
                                          const Identity& identity)
    : holders_(holders) {
  const Lock lock(holders.mutex_);
  holder_ = &holders.FindOrMake(id);
  if (!holder_->tenancy) {
    holder_->tenancy = std::make_shared<Tenancy>(holders.service_, identity);
    holder_->RingAnchors();
  }
  tenancy_ = holder_->tenancy;
  first_ = tenancy_->Leases().empty();
  ++holder_->visits;
}

RemoteClientTable::ActiveCall::~ActiveCall() {
  const Lock lock(holders_.mutex_);
  --holder_->visits;
  // A holder that had nothing had no need of an anchor, and can only now learn where to make one.
  if (first_) holders_.StartGrace(*holder_);
  holders_.Schedule(*holder_);
}

RemoteClientTable::RemoteClientTable(Service& service, const Settings& settings)
    : service_(service),
      settings_(settings),
      expirer_(StartThread("agent-expiry", [this] { Expire(); })) {}

RemoteClientTable::~RemoteClientTable() {
  Stop();
  expirer_.join();
}

std::shared_ptr<Tenancy> RemoteClientTable::Find(const std::string& id) const {
  const Lock lock(mutex_);
  const auto found = holders_.find(id);
  return found == holders_.end() ? nullptr : found->second.tenancy;
}

void RemoteClientTable::Release(const std::string& id, const v1::ReleaseRequest& request) const {
  if (const std::shared_ptr<Tenancy> tenancy = Find(id)) {
    for (const LeaseId lease : request.lease_ids()) tenancy->Release(lease);
  }
}

void RemoteClientTable::Dismiss(const std::string& id) {
  Lock lock(mutex_);
  const auto found = holders_.find(id);
  if (found == holders_.end()) return;
  const std::shared_ptr<Tenancy> tenancy = std::move(found->second.tenancy);
  found->second.RingAnchors();
  lock.unlock();
  if (tenancy) tenancy->End();
}

void RemoteClientTable::Stop() {
  Lock lock(mutex_);
  stopping_ = true;
  expiry_changed_.notify_one();
  std::vector<std::string> ids;
  ids.reserve(holders_.size());
  for (const auto& [id, holder] : holders_) ids.push_back(id);
  lock.unlock();
  for (const std::string& id : ids) Dismiss(id);
}

RemoteClientTable::Holder& RemoteClientTable::FindOrMake(const std::string& id) {
  if (stopping_) Fail(Code::kUnavailable, "the agent is stopping");
  if (const auto found = holders_.find(id); found != holders_.end()) return found->second;
  if (holders_.size() >= kMaxHolders) {
    // Short-lived clients must not use up the places with their epochs.
    std::erase_if(holders_, [](const auto& entry) {
      return !entry.second.tenancy && entry.second.links.empty() && entry.second.visits == 0;
    });
  }
  if (holders_.size() >= kMaxHolders) {
    Fail(Code::kOutOfMemory, "the agent is at its limit of {} clients. End some", kMaxHolders);
  }
  Holder& made = holders_[id];
  StartGrace(made);
  return made;
}

void RemoteClientTable::StartGrace(Holder& holder) {
  holder.expiry = Clock::now() + settings_.grace + kTimeToReturn;
  Schedule(holder);
}

void RemoteClientTable::Schedule(const Holder& holder) {
  if (holder.expiry >= next_expiry_ || holder.Anchored()) return;
  next_expiry_ = holder.expiry;
  expiry_changed_.notify_one();
}

void RemoteClientTable::Expire() {
  Lock lock(mutex_);
  while (!stopping_) {
    const Deadline now = Clock::now();
    next_expiry_ = Deadline::max();
    std::vector<std::shared_ptr<Tenancy>> expired;
    for (auto entry = holders_.begin(); entry != holders_.end();) {
      Holder& holder = entry->second;
      const bool adrift = holder.visits == 0 && !holder.Anchored();
      const bool due = adrift && holder.expiry <= now;
      if (adrift && !due) next_expiry_ = std::min(next_expiry_, holder.expiry);
      if (due && holder.tenancy) expired.push_back(std::move(holder.tenancy));
      entry = due && holder.links.empty() ? holders_.erase(entry) : std::next(entry);
    }
    if (expired.empty()) {
      expiry_changed_.wait_until(lock, Deadline(next_expiry_));
      continue;
    }
    lock.unlock();
    for (const std::shared_ptr<Tenancy>& tenancy : expired) {
      if (const size_t leases = tenancy->Leases().size(); leases > 0) {
        log_.Warn(fmt::format("{} was away for longer than the grace period: ending {} leases",
                              tenancy->label(), leases));
      }
      tenancy->End();
    }
    expired.clear();
    lock.lock();
  }
}

}  // namespace mtier::daemon::agent
