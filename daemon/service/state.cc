#include "daemon/service/state.h"

#include <algorithm>

namespace mtier::daemon {
namespace {

constexpr size_t kMaxHeldByClient = 8192;
// A stopped client holds up the next round of notices for no longer than this.
constexpr std::chrono::milliseconds kLongestRound{250};

}  // namespace

void RequireParticipant(const Identity& client, std::string_view action) {
  if (!client.observer) return;
  Fail(Code::kPermission, "this client connected as an observer, and may not {}", action);
}

ServiceState::ServiceState(Catalog first)
    : reaper([this](SegmentId segment, bool freed) {
        const MutexLock lock(mutex);
        freed ? ledger.Free(segment) : ledger.Linger(segment);
        mutex.Notify();
      }) {
  const MutexLock lock(mutex);
  Adopt(std::move(first));
}

// Before the segments go: the clients outlive this daemon, and so must what they have at agents.
ServiceState::~ServiceState() {
  for (const Catalog::Slot& slot : catalog_->slots) slot.bank->Stop();
}

std::shared_ptr<const Catalog> ServiceState::catalog() const {
  const MutexLock lock(catalog_mutex_);
  return catalog_;
}

void ServiceState::Adopt(Catalog next) {
  const auto adopted = std::make_shared<const Catalog>(std::move(next));
  {
    const MutexLock lock(catalog_mutex_);
    catalog_ = adopted;
  }
  while (counters.size() < adopted->size()) {
    const Catalog::Slot& slot = adopted->slots[counters.size()];
    counters.emplace_back();
    SetCapacity(ledger.AddBank({}, slot.bank->facts().granularity), slot.capacity);
  }
}

void ServiceState::SetCapacity(BankId bank, uint64_t capacity) {
  const auto now = catalog();
  const RemoteUsage usage = now->bank(bank).remote_usage().value_or(RemoteUsage{capacity});
  Ledger::Limits limits = now->LimitsAt(bank, usage.capacity);
  // This node's leases have what the shares at an agent leave.
  limits.capacity -= std::min(limits.capacity, usage.shared);
  ledger.SetLimits(bank, limits);
  mutex.Notify();
}

BankSegment ServiceState::FindLease(ClientId client, LeaseId lease) const {
  const MutexLock lock(mutex);
  const std::optional<SegmentId> id = ledger.Find(client, lease);
  return id && segments.contains(*id) ? Locate(*id) : BankSegment();
}

BankSegment ServiceState::Locate(SegmentId id) const {
  return {ledger.entry(id).bank, ledger.entry(id).size, segments.at(id)};
}

bool ServiceState::IsHold(ClientId client, LeaseId lease) {
  return clients.Get(client).remote_holds.contains(lease) || shares.FindHold(client, lease);
}

size_t ServiceState::CountHeld(ClientId client) const {
  return ledger.LeaseCount(client) + shares.HoldCount(client);
}

void ServiceState::RequireRoomToHold(ClientId client) {
  clients.Get(client);  // throws if it has gone
  if (CountHeld(client) < kMaxHeldByClient) return;
  Fail(Code::kOutOfMemory, "this client is at the limit of {} leases and attached shares",
       kMaxHeldByClient);
}

void ServiceState::Release(ClientId client, LeaseId lease) {
  if (!clients.all().contains(client)) return;
  ClientTable::Client& holder = clients.Get(client);
  storing.erase({client, lease});
  Reap(shares.Release(client, lease));
  if (const auto hold = holder.remote_holds.extract(lease)) hold.mapped().segment->BeginRelease();
  if (const std::optional<SegmentId> id = ledger.End(client, lease)) {
    // It is making progress, though it may not have answered a notice yet.
    holder.silent_since = Clock::now();
    Reap({*id});
  }
}

void ServiceState::Reap(const std::vector<SegmentId>& ended) {
  for (const SegmentId id : ended) {
    temporary.erase(id);
    // One that is still being made is handed to the reaper by its maker.
    if (auto made = segments.extract(id)) {
      made.mapped()->BeginRelease();
      reaper.Add(id, std::move(made.mapped()));
    }
  }
}

std::vector<ClientId> ServiceState::Holders(const std::vector<BankId>& banks) const {
  std::set<ClientId> holders;
  for (const BankId bank : banks) {
    for (const auto& [client, bytes] : ledger.holders(bank)) holders.insert(client);
  }
  return {holders.begin(), holders.end()};
}

void ServiceState::Reclaim(const CallContext& call, Deadline deadline,
                           const std::vector<ClientId>& holders, const std::vector<BankId>& banks,
                           const Monitor::Condition& enough) {
  // The round in progress may have missed a cache that is newer, so this call needs the next. All
  // the calls that come meanwhile share that one: a round for each would cost the square of them.
  TrimRound& round = trim_rounds_[banks];
  const uint64_t stale = round.pending.sequence;
  mutex.Await(call, std::min(deadline, round.began + kLongestRound), [&]() REQUIRES(mutex) {
    return enough() || round.pending.sequence != stale || !clients.Awaits(round.pending);
  });
  if (enough()) return;
  if (round.pending.sequence == stale || !std::ranges::includes(round.holders, holders)) {
    round = {Clock::now(), holders, clients.Ask(holders, banks)};
    for (const BankId bank : banks)
      counters[bank].reclaims += round.pending.clients.empty() ? 0 : 1;
  }
  ClientTable::PendingReports pending = round.pending;
  const auto ending = [&](BankId bank) REQUIRES(mutex) { return ledger.account(bank).ending > 0; };
  mutex.Await(call, deadline, [&]() REQUIRES(mutex) {
    return enough() || !(clients.Awaits(pending) || std::ranges::any_of(banks, ending));
  });
}

LeaseIdLock::~LeaseIdLock() {
  const MutexLock lock(state_.mutex);
  if (state_.clients.all().contains(client_)) return;
  const auto catalog = state_.catalog();
  for (const Catalog::Slot& slot : catalog->slots) slot.bank->ForgetClient(client_);
}

}  // namespace mtier::daemon
