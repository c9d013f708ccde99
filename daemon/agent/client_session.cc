#include "daemon/agent/client_session.h"

#include <fcntl.h>

#include <algorithm>

#include "daemon/agent/sockets.h"

namespace mtier::daemon::agent {
namespace {

// A data connection that has sent its last byte lets go of the segment in a moment. One that takes
// longer than this is busy with a request that its holder has given up.
constexpr std::chrono::seconds kDataWait{1};

// The handles of host and disk banks, so that the service passes over all others.
template <typename Request>
void AskForOwnUse(Request& request) {
  request.clear_gpu_uuid();
  request.clear_accepted_handles();
  request.add_accepted_handles(v1::HANDLE_TYPE_MEMFD);
  request.add_accepted_handles(v1::HANDLE_TYPE_FILE);
}

v1::LeaseResponse WithoutHandle(const v1::LeaseResponse& grant) {
  v1::LeaseResponse told;
  told.set_bank_id(grant.bank_id());
  told.set_size_bytes(grant.size_bytes());
  return told;
}

}  // namespace

ClientSession::Use::Use(std::shared_ptr<ClientSession> session, LeaseId lease, int socket)
    : session_(std::move(session)),
      held_(session_ ? session_->Find(lease) : nullptr),
      socket_(socket) {
  if (!held_) {
    Fail(Code::kNotFound,
         "the agent has no lease {} for this client: it was released, the client was out of reach "
         "for longer than the grace period, or the agent has restarted",
         lease);
  }
  const MutexLock lock(session_->mutex_);
  region_ = held_->region.get();
  if (region_ == nullptr) {
    Fail(Code::kUnavailable, "lease {} is being published or released at the agent", lease);
  }
  held_->users.insert(socket);
}

ClientSession::Use::~Use() {
  const MutexLock lock(session_->mutex_);
  held_->users.erase(socket_);
  session_->mutex_.Notify();
}

ClientSession::ClientSession(Service& service, Identity identity)
    : service_(service), identity_(std::move(identity)) {
  identity_.id = service.Connect(identity_, channel_).client;
}

std::vector<LeaseId> ClientSession::Leases() const {
  const MutexLock lock(mutex_);
  std::vector<LeaseId> leases;
  leases.reserve(held_.size());
  for (const auto& [lease, held] : held_) leases.push_back(lease);
  return leases;
}

v1::LeaseResponse ClientSession::Lease(v1::LeaseRequest request) {
  AskForOwnUse(request);
  request.clear_addressable();
  const LeaseLock lease_lock(lease_locks_, request.lease_id());
  const v1::LeaseResponse grant = service_.leases.Lease(NewCall(), request);
  Keep(request.lease_id(), grant, false);
  return WithoutHandle(grant);
}

v1::AttachResponse ClientSession::Attach(v1::AttachRequest request,
                                         const std::function<void(size_t)>& make_room) {
  AskForOwnUse(request);
  const LeaseLock lease_lock(lease_locks_, request.lease_id());
  v1::AttachResponse response = service_.shares.Attach(NewCall(), request, make_room);
  Keep(request.lease_id(), response.segment(), true);
  *response.mutable_segment() = WithoutHandle(response.segment());
  return response;
}

v1::Share ClientSession::Publish(const v1::PublishRequest& request) {
  const LeaseId lease = request.lease_id();
  const LeaseLock lease_lock(lease_locks_, lease);
  const std::shared_ptr<Held> held = Find(lease);
  // The service knows a repeated call from a wrong one.
  if (!held || held->is_share) return service_.shares.Publish(NewCall(), request);
  Close(*held, Clock::now() + kDataWait);
  try {
    v1::Share share = service_.shares.Publish(NewCall(), request);
    Forget(lease);
    return share;
  } catch (const Failure&) {
    if (const auto segment = service_.state.FindLease(identity_.id, lease).segment) {
      Open(lease, held, segment->Export(held->grant.handle_type()).descriptor);
    } else {
      Forget(lease);
    }
    throw;
  }
}

void ClientSession::Release(LeaseId lease) {
  const LeaseLock lease_lock(lease_locks_, lease);
  if (const std::shared_ptr<Held> held = Find(lease)) {
    Forget(lease);
    Close(*held, Clock::now() + kDataWait);
    service_.leases.Release(identity_.id, lease);
  }
}

void ClientSession::Report(const v1::Report& report) {
  channel_->Answered(report.sequence());
  // A holder does not know which of the agent's banks a segment is in, so only its total counts.
  uint64_t active = 0;
  for (const v1::Holding& holding : report.holdings()) active += holding.active_bytes();
  const MutexLock lock(mutex_);
  if (ended_) return;
  std::map<BankId, uint64_t> leased;
  for (const auto& [lease, held] : held_) {
    if (!held->is_share) leased[held->grant.bank_id()] += held->grant.size_bytes();
  }
  v1::Report by_bank;
  by_bank.set_sequence(report.sequence());
  for (const auto& [bank, bytes] : leased) {
    v1::Holding& holding = *by_bank.add_holdings();
    holding.set_bank_id(bank);
    holding.set_active_bytes(std::min(bytes, active));
    active -= holding.active_bytes();
  }
  service_.Report(identity_.id, by_bank);
}

void ClientSession::End() {
  std::map<LeaseId, std::shared_ptr<Held>> all;
  {
    const MutexLock lock(mutex_);
    ended_ = true;
    all.swap(held_);
  }
  const Deadline shut_down_at = Clock::now() + kDataWait;
  for (const auto& [lease, held] : all) Close(*held, shut_down_at);
  service_.Disconnect(identity_.id);
}

CallContext ClientSession::NewCall() const {
  return {identity_, [this] { return ended_.load(); }};
}

std::shared_ptr<ClientSession::Held> ClientSession::Find(LeaseId lease) const {
  const MutexLock lock(mutex_);
  const auto found = held_.find(lease);
  return found == held_.end() ? nullptr : found->second;
}

void ClientSession::Keep(LeaseId lease, const v1::LeaseResponse& grant, bool is_share) {
  const std::shared_ptr<Held> earlier = Find(lease);
  try {
    Fd descriptor = channel_->TakeDescriptor(lease);
    if (!earlier) Open(lease, std::make_shared<Held>(Held{grant, is_share}), std::move(descriptor));
  } catch (...) {
    if (!earlier) service_.leases.Release(identity_.id, lease);
    throw;
  }
}

void ClientSession::Open(LeaseId lease, const std::shared_ptr<Held>& held, Fd descriptor) {
  // A publish that failed late has sealed the lease.
  const bool writable = !held->is_share && (fcntl(descriptor.get(), F_GETFL) & O_ACCMODE) == O_RDWR;
  auto region = std::make_unique<const Region>(std::move(descriptor), held->grant.handle_type(),
                                               held->grant.size_bytes(), writable);
  const MutexLock lock(mutex_);
  if (ended_) Fail(Code::kUnavailable, "the client's leases at the agent ended during the call");
  held->region = std::move(region);
  held_[lease] = held;
}

void ClientSession::Close(Held& held, Deadline shut_down_at) {
  std::unique_ptr<const Region> region;  // outlasts the lock, since unmapping is slow
  const MutexLock lock(mutex_);
  region = std::move(held.region);
  const auto unused = [&] { return held.users.empty(); };
  if (mutex_.Await(shut_down_at, unused)) return;
  for (const int socket : held.users) ShutDown(socket);
  mutex_.Await(Deadline::max(), unused);
}

void ClientSession::Forget(LeaseId lease) {
  const MutexLock lock(mutex_);
  held_.erase(lease);
}

}  // namespace mtier::daemon::agent
