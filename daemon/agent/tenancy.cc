#include "daemon/agent/tenancy.h"

#include <fcntl.h>

#include <algorithm>

#include "daemon/agent/sockets.h"

namespace mtier::daemon::agent {
namespace {

// A lane that has sent its last byte lets go of the segment in a moment. One that takes longer than
// this is busy with a request that its holder has given up.
constexpr std::chrono::seconds kLaneWait{1};

// The handles of host and disk banks, so that the broker passes over all others.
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

[[noreturn]] void FailEnded() {
  Fail(Code::kUnavailable, "the client's leases at the agent ended during the call");
}

}  // namespace

Tenancy::Use::Use(std::shared_ptr<Tenancy> tenancy, LeaseId lease, int socket)
    : tenancy_(std::move(tenancy)),
      held_(tenancy_ ? tenancy_->Find(lease) : nullptr),
      socket_(socket) {
  if (!held_) {
    Fail(Code::kNotFound,
         "the agent has no lease {} for this client: it was released, the client was out of reach "
         "for longer than the grace period, or the agent has restarted",
         lease);
  }
  const Lock lock(tenancy_->mutex_);
  region_ = held_->region.get();
  if (region_ == nullptr) {
    Fail(Code::kUnavailable, "lease {} is being published or released at the agent", lease);
  }
  held_->users.insert(socket);
}

Tenancy::Use::~Use() {
  const Lock lock(tenancy_->mutex_);
  held_->users.erase(socket_);
  tenancy_->changed_.notify_all();
}

Tenancy::Turn::Turn(Tenancy& tenancy, LeaseId lease) : tenancy_(tenancy), lease_(lease) {
  Lock lock(tenancy.mutex_);
  tenancy.changed_.wait(lock, [&] { return !tenancy.turns_.contains(lease); });
  tenancy.turns_.insert(lease);
}

Tenancy::Turn::~Turn() {
  const Lock lock(tenancy_.mutex_);
  tenancy_.turns_.erase(lease_);
  tenancy_.changed_.notify_all();
}

Tenancy::Tenancy(Broker& broker, const Identity& identity, std::function<void()> noticed)
    : broker_(broker),
      label_(Label(identity)),
      mailbox_(std::move(noticed)),
      client_(broker.Connect(identity, mailbox_.brokers_end()).client) {}

std::vector<LeaseId> Tenancy::Leases() const {
  const Lock lock(mutex_);
  std::vector<LeaseId> leases;
  leases.reserve(held_.size());
  for (const auto& [lease, held] : held_) leases.push_back(lease);
  return leases;
}

v1::LeaseResponse Tenancy::Lease(v1::LeaseRequest request) {
  AskForOwnUse(request);
  request.clear_addressable();
  const Turn turn(*this, request.lease_id());
  mailbox_.Collect();  // makes room for the descriptor
  const v1::LeaseResponse grant = broker_.Lease(client_, request, cancelled_);
  Keep(request.lease_id(), grant, false);
  return WithoutHandle(grant);
}

v1::AttachResponse Tenancy::Attach(v1::AttachRequest request,
                                   const std::function<void(size_t)>& make_room) {
  AskForOwnUse(request);
  const Turn turn(*this, request.lease_id());
  mailbox_.Collect();
  auto [response, manifest] = broker_.Attach(client_, request, cancelled_, make_room);
  Keep(request.lease_id(), response.segment(), true);
  *response.mutable_segment() = WithoutHandle(response.segment());
  response.set_manifest(*manifest);
  return std::move(response);
}

v1::Share Tenancy::Publish(const v1::PublishRequest& request) {
  const LeaseId lease = request.lease_id();
  const Turn turn(*this, lease);
  const std::shared_ptr<Held> held = Find(lease);
  // The broker knows a repeated call from a wrong one.
  if (!held || held->is_share) return broker_.Publish(client_, request, cancelled_);
  Close(*held, Clock::now() + kLaneWait);
  try {
    v1::Share share = broker_.Publish(client_, request, cancelled_);
    Forget(lease);
    return share;
  } catch (const Failure&) {
    if (const auto segment = broker_.Inspect(client_, lease).segment) {
      Open(lease, held, segment->Export(held->grant.handle_type()).descriptor);
    } else {
      Forget(lease);
    }
    throw;
  }
}

void Tenancy::Release(LeaseId lease) {
  const Turn turn(*this, lease);
  if (const std::shared_ptr<Held> held = Find(lease)) {
    Forget(lease);
    Close(*held, Clock::now() + kLaneWait);
    broker_.Release(client_, lease);
  }
}

void Tenancy::Report(const v1::Report& report) {
  mailbox_.Answered(report.sequence());
  // A holder does not know which of the agent's banks a segment is in, so only its total counts.
  uint64_t active = 0;
  for (const v1::Holding& holding : report.holdings()) active += holding.active_bytes();
  const Lock lock(mutex_);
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
  broker_.Report(client_, by_bank);
}

void Tenancy::End() {
  Lock lock(mutex_);
  ended_ = true;
  const auto all = std::exchange(held_, {});
  lock.unlock();
  const Deadline cut_lanes_at = Clock::now() + kLaneWait;
  for (const auto& [lease, held] : all) Close(*held, cut_lanes_at);
  broker_.Disconnect(client_);
}

std::shared_ptr<Tenancy::Held> Tenancy::Find(LeaseId lease) const {
  const Lock lock(mutex_);
  const auto found = held_.find(lease);
  return found == held_.end() ? nullptr : found->second;
}

void Tenancy::Keep(LeaseId lease, const v1::LeaseResponse& grant, bool is_share) {
  const std::shared_ptr<Held> earlier = Find(lease);
  try {
    Fd descriptor = mailbox_.TakeDescriptor(lease);
    if (!earlier) Open(lease, std::make_shared<Held>(Held{grant, is_share}), std::move(descriptor));
  } catch (...) {
    if (!earlier) broker_.Release(client_, lease);
    throw;
  }
}

void Tenancy::Open(LeaseId lease, const std::shared_ptr<Held>& held, Fd descriptor) {
  // A publish that failed late has sealed the lease.
  const bool writable = !held->is_share && (fcntl(descriptor.get(), F_GETFL) & O_ACCMODE) == O_RDWR;
  auto region = std::make_unique<const Region>(std::move(descriptor), held->grant.handle_type(),
                                               held->grant.size_bytes(), writable);
  const Lock lock(mutex_);
  if (ended_) FailEnded();
  held->region = std::move(region);
  held_[lease] = held;
}

void Tenancy::Close(Held& held, Deadline cut_lanes_at) {
  Lock lock(mutex_);
  const std::unique_ptr<const Region> region = std::move(held.region);
  const auto unused = [&] { return held.users.empty(); };
  if (!changed_.wait_until(lock, cut_lanes_at, unused)) {
    for (const int socket : held.users) ShutDown(socket);
    changed_.wait(lock, unused);
  }
  lock.unlock();  // unmapping is slow
}

void Tenancy::Forget(LeaseId lease) {
  const Lock lock(mutex_);
  held_.erase(lease);
}

}  // namespace mtier::daemon::agent
