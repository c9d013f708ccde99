#include "daemon/service/leases.h"

#include <algorithm>

#include "common/checksums.h"
#include "common/protocol.h"
#include "common/text.h"
#include "daemon/config/accounts.h"

namespace mtier::daemon {
namespace {

// Why a bank could not serve the request however much room it had, or "". Throws Offline.
std::string WhyUnusable(const CallContext& call, const v1::LeaseRequest& request,
                        const Catalog& catalog, BankId id) {
  const Bank& bank = catalog.bank(id);
  if (request.addressable() && !bank.facts().addressable) {
    return "memory with an address was asked for, and only gpu and host banks have that";
  }
  const std::string mismatch = HandleExporter(request).Mismatch(bank);
  return mismatch.empty() ? bank.CheckReady(call) : mismatch;
}

// Why a bank of the overflow chain is not even tried, or "".
std::string WhySkipped(const v1::LeaseRequest& request, const Catalog& catalog, BankId first,
                       BankId id) {
  if (catalog.retired(id)) return "it has left the configuration. Choose another bank";
  // Elsewhere it would not outlast a reboot, or other nodes would not see it.
  const BankFacts& asked = catalog.bank(first).facts();
  if (request.for_share() && !asked.addressable && catalog.bank(id).facts().kind != asked.kind) {
    return "a share overflows from a disk or dpu bank only to one of the same kind";
  }
  return "";
}

}  // namespace

v1::LeaseResponse LeaseService::Lease(const CallContext& call, const v1::LeaseRequest& request) {
  const HandleExporter exporter(request);
  if (request.least_bytes() == 0 || request.least_bytes() > kMaxBytes) {
    Fail(Code::kInvalidArgument, "least_bytes is {}. Ask for 1 byte to {}", request.least_bytes(),
         FormatSize(kMaxBytes));
  }
  RequireParticipant(call.client, "lease");
  const ClientId client = call.client.id;
  const LeaseId lease = request.lease_id();
  const LeaseIdLock lease_lock(state_, call, lease);
  const MutexLock lock(state_.mutex);
  if (state_.IsHold(client, lease)) {
    Fail(Code::kInvalidArgument, "lease_id {} is a hold on a share. Choose another", lease);
  }
  ClientTable::Client& own = state_.clients.Get(client);
  // A Publish of this id is no longer a retry.
  std::erase_if(own.published, [&](const auto& published) { return published.first == lease; });
  const std::shared_ptr<ClientChannel> channel = own.channel;
  const std::optional<SegmentId> earlier = state_.ledger.Find(client, lease);
  const BankSegment leased = state_.Locate(earlier ? *earlier : Grant(call, request));
  try {
    const MutexUnlock unlock(state_.mutex);
    return exporter.Export(*state_.catalog(), leased, *channel);
  } catch (...) {
    // The client may be using a segment that it was given before.
    if (!earlier) state_.Release(client, lease);
    throw;
  }
}

void LeaseService::Release(ClientId client, LeaseId lease) {
  const MutexLock lock(state_.mutex);
  state_.Release(client, lease);
}

SegmentId LeaseService::Grant(const CallContext& call, const v1::LeaseRequest& request) {
  if (Clock::now() < state_.declarations_due) {
    state_.mutex.Await(state_.declarations_due, [] { return false; });
  }
  const auto catalog = state_.catalog();
  const Credentials& who = call.client.credentials;
  const BankId first = catalog->Find(std::to_string(request.bank_id()));
  catalog->access().RequireAdmission(who, first);
  std::vector<BankId> chain = catalog->OverflowChain(first, who);
  if (request.has_overflow_limit() && request.overflow_limit() < chain.size()) {
    chain.resize(request.overflow_limit() + 1);
  }
  Refusal refusal(request.least_bytes());
  Code code = Code::kOutOfMemory;
  for (const BankId bank : chain) {
    const std::string& name = catalog->name(bank);
    const BankFacts& facts = catalog->bank(bank).facts();
    try {
      std::string reason = WhySkipped(request, *catalog, first, bank);
      if (reason.empty()) {
        const MutexUnlock unlock(state_.mutex);
        reason = WhyUnusable(call, request, *catalog, bank);
        if (!reason.empty() && bank == first) {
          Fail(Code::kUnsupported, "bank {} cannot be used: {}. Choose another bank", Quote(name),
               reason);
        }
      }
      if (!reason.empty()) {
        refusal.Add(name, reason);
        continue;
      }
      if (facts.agent != nullptr) state_.SetCapacity(bank, 0);
      uint64_t least = request.least_bytes();
      if (request.for_share() && !facts.addressable) least = WithChecksums(least);
      const Attempt attempt{call, request, *catalog, {call.client.id, who.uid}, bank, least};
      if (const std::optional<SegmentId> id = GrantFrom(attempt)) {
        ++state_.counters[bank].grants;
        if (bank == first) return *id;
        ++state_.counters[first].overflows;
        if (catalog->config.banks[bank].role == BankRole::kTemporary) state_.temporary.insert(*id);
        return *id;
      }
      refusal.Add(DescribeShortage(attempt));
    } catch (const Offline& offline) {
      if (code != Code::kNotYet) code = offline.code();
      refusal.AddOffline(name, offline.what(), facts.agent != nullptr);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory) throw;
      refusal.Add(name, failure.what());
    }
  }
  if (code != Code::kNotYet) ++state_.counters[first].refusals;
  throw Failure(code, refusal.Text());
}

std::optional<SegmentId> LeaseService::GrantFrom(const Attempt& attempt) {
  const uint64_t preferred = attempt.request.preferred_bytes();
  uint64_t size = FindRoom(attempt, preferred);
  if (size == 0) return std::nullopt;
  try {
    return Make(attempt, size);
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory) throw;
  }
  // The bank has room and the machine has not: reserves and caches may be what is in the way.
  const std::vector<BankId> banks = attempt.catalog.SharingMemoryWith(attempt.bank);
  {
    const MutexUnlock unlock(state_.mutex);
    for (const BankId bank : banks) attempt.catalog.bank(bank).Shed();
  }
  state_.Reclaim(attempt.call, attempt.call.deadline(), state_.Holders(banks), banks,
                 [] { return false; });
  size = FindRoom(attempt, std::min(attempt.least, preferred));
  return size == 0 ? std::nullopt : std::optional(Make(attempt, size));
}

uint64_t LeaseService::FindRoom(const Attempt& attempt, uint64_t preferred) {
  const Tenant tenant = attempt.tenant;
  const BankId bank = attempt.bank;
  const uint64_t least = attempt.least;
  const auto size = [&]() REQUIRES(state_.mutex) {
    return state_.ledger.SizeGrant(tenant, bank, least, preferred);
  };
  const Ledger::Account& account = state_.ledger.account(bank);
  if (size() > 0 || least > account.ceiling()) return size();

  // Only those are asked whose caches count against what is short.
  const Ledger::Room room = account.RoomFor(state_.ledger.UsageOf(tenant, bank));
  std::vector<ClientId> holders = state_.Holders({bank});
  std::erase_if(holders, [&](ClientId holder) REQUIRES(state_.mutex) {
    const bool same_user = state_.clients.Get(holder).identity.credentials.uid == tenant.user;
    return holder != tenant.client && least <= room.bank && (!same_user || least <= room.user);
  });
  state_.Reclaim(attempt.call, attempt.call.deadline(), holders, {bank},
                 [&]() REQUIRES(state_.mutex) { return size() > 0; });
  return size();
}

SegmentId LeaseService::Make(const Attempt& attempt, uint64_t size) {
  const ClientId client = attempt.tenant.client;
  const LeaseId lease = attempt.request.lease_id();
  state_.RequireRoomToHold(client);
  SegmentId id = state_.ledger.Lease(attempt.tenant, lease, attempt.bank, size);
  const auto uncount = [&]() REQUIRES(state_.mutex) {
    state_.ledger.End(client, lease);
    state_.ledger.Free(id);
  };
  std::shared_ptr<Segment> segment;
  bool cancelled = false;
  try {
    const MutexUnlock unlock(state_.mutex);
    segment = attempt.catalog.bank(attempt.bank).Create(size, {attempt.call, attempt.least});
    cancelled = attempt.call.cancelled();
  } catch (...) {
    uncount();
    state_.mutex.Notify();
    throw;
  }
  if (cancelled || state_.ledger.Find(client, lease) != id) {
    state_.ledger.End(client, lease);
    state_.reaper.Add(id, std::move(segment));
    Fail(Code::kUnavailable, "the lease was given up while its segment was being made");
  }
  if (const uint64_t granted = segment->granted_bytes().value_or(size); granted < size) {
    uncount();
    id = state_.ledger.Lease(attempt.tenant, lease, attempt.bank, granted);
  }
  state_.segments[id] = std::move(segment);
  return id;
}

Refusal::Shortage LeaseService::DescribeShortage(const Attempt& attempt) {
  const Bank& bank = attempt.catalog.bank(attempt.bank);
  Refusal::Shortage shortage{.id = attempt.bank,
                             .name = attempt.catalog.name(attempt.bank),
                             .least = attempt.least,
                             .most_capacity = bank.facts().most_capacity,
                             .account = state_.ledger.account(attempt.bank),
                             .usage = state_.ledger.UsageOf(attempt.tenant, attempt.bank),
                             .client = Label(state_.clients.Get(attempt.tenant.client).identity)};
  if (const std::optional<RemoteUsage> remote = bank.remote_usage()) {
    shortage.most_capacity = remote->most_capacity;
    shortage.account.capacity = remote->capacity;
    shortage.account.shared = remote->shared;
    shortage.account.leased += remote->shared;
  }
  const auto& holders = state_.ledger.holders(attempt.bank);
  const auto largest = std::ranges::max_element(holders, {}, [](auto& one) { return one.second; });
  if (largest != holders.end()) {
    shortage.largest = fmt::format("{}, {}", Label(state_.clients.Get(largest->first).identity),
                                   FormatSize(largest->second));
  }
  if (attempt.least > shortage.account.RoomFor(shortage.usage).user) {
    const MutexUnlock unlock(state_.mutex);
    shortage.user = "user " + UserName(attempt.tenant.user);
  }
  return shortage;
}

}  // namespace mtier::daemon
