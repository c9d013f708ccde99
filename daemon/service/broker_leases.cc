// The broker's leases: finding a bank with room, and making the segment.
#include <algorithm>

#include "common/checksums.h"
#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "daemon/banks/dpu/dpu_bank.h"
#include "daemon/banks/gpu/offline_bank.h"
#include "daemon/config/accounts.h"
#include "daemon/service/broker.h"
#include "daemon/service/delivery.h"

namespace mtier::daemon {

// Only an agent knows how large its bank is, and what the shares there take. This node's leases
// have the rest.
void Broker::FollowAgent(BankId bank) {
  const DpuBank::Extent extent = catalog_.dpu(bank)->extent();
  Ledger::Limits limits = catalog_.LimitsAt(bank, extent.capacity);
  limits.capacity -= std::min(limits.capacity, extent.shared);
  ledger_.SetLimits(bank, limits);
}

struct Broker::Call {
  uint64_t LeastIn(const Bank& bank) const {
    const bool with_checksums = request.for_share() && !bank.facts().addressable;
    return with_checksums ? WithChecksums(request.least_bytes()) : request.least_bytes();
  }

  /// Why `bank` could not serve this call however much room it had, or "". Throws Offline.
  std::string Mismatch(const Catalog& catalog, BankId id) const {
    const Bank& bank = catalog.bank(id);
    if (request.addressable() && !bank.facts().addressable) {
      return "memory with an address was asked for, and only gpu and host banks have that";
    }
    const std::string mismatch = delivery.Mismatch(bank);
    const DpuBank* far = catalog.dpu(id);
    return mismatch.empty() && far != nullptr ? far->Mismatch(far->Reach(ForAgent())) : mismatch;
  }

  /// An agent waits for room as long as this daemon would, and then has the segment to make.
  Wait ForAgent() const {
    return {patience.cancelled, patience.deadline - kLeaseWait + Wait::kLongest};
  }

  Tenant tenant;
  const v1::LeaseRequest& request;
  const Delivery& delivery;
  Patience patience;
};

v1::LeaseResponse Broker::Lease(ClientId client, const v1::LeaseRequest& request,
                                const Cancelled& cancelled) {
  const Delivery delivery(request);
  if (request.least_bytes() == 0 || request.least_bytes() > kMaxBytes) {
    Fail(Code::kInvalidArgument, "least_bytes is {}. Ask for 1 byte to {}", request.least_bytes(),
         FormatSize(kMaxBytes));
  }
  Lock lock(mutex_);
  RequireParticipant(client, "lease");
  const Call call{{client, roster_.Get(client).identity.credentials.uid},
                  request,
                  delivery,
                  {cancelled, Clock::now() + kLeaseWait}};
  const Turn turn(*this, lock, client, request.lease_id(), call.patience);
  if (shares_.FindHold(client, request.lease_id())) {
    Fail(Code::kInvalidArgument, "lease_id {} is a hold on a share. Choose another",
         request.lease_id());
  }

  const std::optional<SegmentId> earlier = ledger_.Find(client, request.lease_id());
  const SegmentId id = earlier ? *earlier : Grant(lock, call);
  const Ledger::Entry entry = ledger_.entry(id);
  const std::shared_ptr<const Segment> segment = segments_.at(id);
  const std::shared_ptr<const Fd> socket = roster_.Get(client).socket;
  lock.unlock();
  try {
    return delivery.Send(catalog_, entry, *segment, *socket);
  } catch (...) {
    // The client may be using a segment that it was given before.
    if (!earlier) Release(client, request.lease_id());
    throw;
  }
}

Broker::Leased Broker::Inspect(ClientId client, LeaseId lease) const {
  const Lock lock(mutex_);
  const std::optional<SegmentId> id = ledger_.Find(client, lease);
  const auto made = id ? segments_.find(*id) : segments_.end();
  if (made == segments_.end()) return {};
  return {ledger_.entry(*id).bank, made->second};
}

Identity Broker::IdentityOf(ClientId client) const {
  const Lock lock(mutex_);
  return roster_.Get(client).identity;
}

Lessee Broker::LesseeOf(ClientId client) const {
  const Identity& who = roster_.Get(client).identity;
  return {client, who.credentials.uid, who.pid, who.job, ProgramOf(who)};
}

SegmentId Broker::Grant(Lock& lock, const Call& call) {
  while (Clock::now() < declared_by_) changed_.wait_until(lock, declared_by_);
  const v1::LeaseRequest& request = call.request;
  const BankId first = catalog_.Find(std::to_string(request.bank_id()));
  const Credentials& who = roster_.Get(call.tenant.client).identity.credentials;
  catalog_.access().RequireAdmission(who, first);
  std::vector<BankId> chain = Chain(first, who);
  if (request.has_overflow_limit() && request.overflow_limit() < chain.size()) {
    chain.resize(request.overflow_limit() + 1);
  }
  Refusal refusal(request.least_bytes());
  Code code = Code::kOutOfMemory;
  for (const BankId bank : chain) {
    if (catalog_.retired(bank)) {
      refusal.Add(catalog_.name(bank), "it has left the configuration. Choose another bank");
      continue;
    }
    // Elsewhere it would not outlast a reboot, or other nodes would not see it.
    if (const BankFacts& asked = catalog_.bank(first).facts();
        request.for_share() && !asked.addressable &&
        catalog_.bank(bank).facts().kind != asked.kind) {
      refusal.Add(catalog_.name(bank),
                  "a share overflows from a disk or dpu bank only to one of the same kind");
      continue;
    }
    // Read first: if it comes online meanwhile, Mismatch may not have seen its real facts.
    const OfflineGpuBank* offline_gpu = catalog_.offline_gpu(bank);
    try {
      lock.unlock();
      const std::string mismatch = call.Mismatch(catalog_, bank);
      lock.lock();
      if (!mismatch.empty() && bank == first) {
        Fail(Code::kUnsupported, "bank {} cannot be used: {}. Choose another bank",
             Quote(catalog_.name(bank)), mismatch);
      }
      if (!mismatch.empty()) {
        refusal.Add(catalog_.name(bank), mismatch);
        continue;
      }
      if (offline_gpu != nullptr) throw Offline(Code::kUnavailable, offline_gpu->reason());
      if (catalog_.dpu(bank) != nullptr) FollowAgent(bank);
      if (const std::optional<SegmentId> id = GrantFrom(lock, call, bank)) {
        ++tallies_[bank].grants;
        if (bank == first) return *id;
        ++tallies_[first].overflows;
        if (catalog_.config(bank).role == BankRole::kTemporary) temporary_.insert(*id);
        return *id;
      }
      refusal.Add(DescribeShortage(lock, call, bank));
    } catch (const Offline& offline) {
      if (!lock) lock.lock();
      if (code != Code::kNotYet) code = offline.code();
      refusal.AddOffline(catalog_.name(bank), offline.what(), offline_gpu == nullptr);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory) throw;
      if (!lock) lock.lock();
      refusal.Add(catalog_.name(bank), failure.what());
    }
  }
  if (code != Code::kNotYet) ++tallies_[first].refusals;
  throw Failure(code, refusal.Text());
}

std::optional<SegmentId> Broker::GrantFrom(Lock& lock, const Call& call, BankId bank) {
  uint64_t size = FindRoom(lock, call, bank, call.request.preferred_bytes());
  if (size == 0) return std::nullopt;
  try {
    return Make(lock, call, bank, size);
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory) throw;
  }
  // The bank has room and the machine has not: reserves and caches may be what is in the way.
  const std::vector<BankId> rivals = catalog_.Rivals(bank);
  lock.unlock();
  for (const BankId rival : rivals) catalog_.bank(rival).Shed();
  lock.lock();
  Reclaim(lock, call.patience, Holders(rivals), rivals, [] { return false; });
  const uint64_t least = call.LeastIn(catalog_.bank(bank));
  size = FindRoom(lock, call, bank, std::min(least, call.request.preferred_bytes()));
  return size == 0 ? std::nullopt : std::optional(Make(lock, call, bank, size));
}

uint64_t Broker::FindRoom(Lock& lock, const Call& call, BankId bank, uint64_t preferred) {
  const uint64_t least = call.LeastIn(catalog_.bank(bank));
  const auto size = [&] { return ledger_.SizeGrant(call.tenant, bank, least, preferred); };
  if (size() > 0 || least > ledger_.account(bank).ceiling()) return size();

  // Only those are asked whose caches count against what is short.
  const Ledger::Room room = ledger_.account(bank).RoomFor(ledger_.UsageOf(call.tenant, bank));
  std::vector<ClientId> clients = Holders({bank});
  std::erase_if(clients, [&](ClientId holder) {
    const bool same_user = roster_.Get(holder).identity.credentials.uid == call.tenant.user;
    return holder != call.tenant.client && least <= room.bank && (!same_user || least <= room.user);
  });
  Reclaim(lock, call.patience, clients, {bank}, [&] { return size() > 0; });
  return size();
}

SegmentId Broker::Make(Lock& lock, const Call& call, BankId bank, uint64_t size) {
  const ClientId client = call.tenant.client;
  const LeaseId lease = call.request.lease_id();
  const Lessee lessee = LesseeOf(client);  // it may have gone while the lock was released
  RequireLeaseRoom(client);
  SegmentId id = ledger_.Lease(call.tenant, lease, bank, size);
  lock.unlock();
  std::shared_ptr<Segment> segment;
  uint64_t made = size;
  try {
    if (const DpuBank* far = catalog_.dpu(bank)) {
      // Other nodes draw on the bank too, so its agent may give less.
      const uint64_t least = call.LeastIn(*far);
      const bool stretched = size > RoundUp(least, kPageBytes);
      auto leased = far->Lease(least, stretched ? size : 0, lessee, call.ForAgent());
      made = std::min(size, leased->size());
      segment = std::move(leased);
    } else {
      segment = catalog_.bank(bank).Create(size, lessee);
    }
  } catch (...) {
    lock.lock();
    ledger_.End(client, lease);
    ledger_.Free(id);
    changed_.notify_all();
    throw;
  }
  const bool cancelled = call.patience.cancelled();
  lock.lock();
  if (cancelled || ledger_.Find(client, lease) != id) {
    ledger_.End(client, lease);
    reaper_.Add(id, std::move(segment));
    Fail(Code::kUnavailable, "the lease was given up while its segment was being made");
  }
  if (made < size) {
    ledger_.End(client, lease);
    ledger_.Free(id);
    id = ledger_.Lease(call.tenant, lease, bank, made);
  }
  segments_[id] = std::move(segment);
  return id;
}

Refusal::Shortage Broker::DescribeShortage(Lock& lock, const Call& call, BankId bank) const {
  Refusal::Shortage shortage{.id = bank,
                             .name = catalog_.name(bank),
                             .least = call.LeastIn(catalog_.bank(bank)),
                             .most_capacity = catalog_.bank(bank).facts().most_capacity,
                             .account = ledger_.account(bank),
                             .usage = ledger_.UsageOf(call.tenant, bank),
                             .client = Label(roster_.Get(call.tenant.client).identity)};
  if (const DpuBank* far = catalog_.dpu(bank)) {
    const DpuBank::Extent extent = far->extent();
    shortage.most_capacity = extent.far_capacity;
    shortage.account.capacity = extent.capacity;
    shortage.account.shared = extent.shared;
    shortage.account.leased += extent.shared;
  }
  const auto& holders = ledger_.holders(bank);
  const auto largest = std::max_element(holders.begin(), holders.end(),
                                        [](auto& a, auto& b) { return a.second < b.second; });
  if (largest != holders.end()) {
    shortage.largest = fmt::format("{}, {}", Label(roster_.Get(largest->first).identity),
                                   FormatSize(largest->second));
  }
  if (call.LeastIn(catalog_.bank(bank)) > shortage.account.RoomFor(shortage.usage).user) {
    lock.unlock();
    shortage.user = "user " + UserName(call.tenant.user);
    lock.lock();
  }
  return shortage;
}

}  // namespace mtier::daemon
