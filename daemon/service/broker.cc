#include "daemon/service/broker.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/failure.h"
#include "common/gpu_uuid.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxLeasesOfClient = 8192;
// A gRPC client drops a status of more than 8 KiB, so a long chain is not listed in full.
constexpr size_t kMaxRefusalsListed = 4;
// For caches to be given up and ended segments to be freed, over all the banks tried.
constexpr auto kLeaseWait = 20s;
constexpr auto kReportWait = 500ms;
// Patience running out and a caller hanging up wake nobody, so a waiter looks this often.
constexpr auto kWaitSlice = 50ms;

void Validate(const v1::LeaseRequest& request) {
  if (request.lease_id() == 0) Fail(Code::kInvalidArgument, "lease_id is 0. Choose another");
  if (request.least_bytes() == 0 || request.least_bytes() > kMaxBytes) {
    Fail(Code::kInvalidArgument, "least_bytes is {}. Ask for 1 byte to {}", request.least_bytes(),
         FormatSize(kMaxBytes));
  }
  if (!request.gpu_uuid().empty() && request.gpu_uuid().size() != kGpuUuidBytes) {
    Fail(Code::kInvalidArgument, "gpu_uuid has {} bytes. Send {}, or none",
         request.gpu_uuid().size(), kGpuUuidBytes);
  }
  if (request.accepted_handles().empty()) {
    Fail(Code::kInvalidArgument, "accepted_handles is empty. Name at least one handle type");
  }
}

std::optional<v1::HandleType> AgreeOnHandle(const Bank& bank, const v1::LeaseRequest& request) {
  const auto& offered = bank.facts().handle_types;
  const auto& accepted = request.accepted_handles();
  const auto found =
      std::find_first_of(offered.begin(), offered.end(), accepted.begin(), accepted.end());
  return found == offered.end() ? std::nullopt : std::optional(*found);
}

// Why `bank` could not serve this client however much room it had, or "".
std::string Mismatch(const Bank& bank, const v1::LeaseRequest& request) {
  if (!AgreeOnHandle(bank, request)) {
    return fmt::format("it gives {}, which this client cannot use",
                       v1::HandleType_Name(bank.facts().handle_types.back()));
  }
  if (!request.gpu_uuid().empty() && !bank.ReachableFrom(request.gpu_uuid())) {
    return fmt::format("{} has no peer access to its GPU (see nvidia-smi topo -m)",
                       FormatGpuUuid(request.gpu_uuid()));
  }
  return "";
}

v1::LeaseResponse Deliver(const Bank& bank, const Segment& segment, const Fd& socket,
                          const v1::LeaseRequest& request) {
  const std::optional<v1::HandleType> type = AgreeOnHandle(bank, request);
  if (!type) Fail(Code::kInvalidArgument, "accepted_handles differs from the first request's");
  Handle handle = segment.Export(*type);
  if (handle.descriptor) {
    v1::DaemonPacket packet;
    packet.mutable_lease_descriptor()->set_lease_id(request.lease_id());
    if (const int error =
            SendPacket(socket.get(), packet.SerializeAsString(), handle.descriptor.get())) {
      Fail(Code::kUnavailable, "cannot send the descriptor ({}). Keep reading the side socket",
           ErrnoText(error));
    }
  }
  v1::LeaseResponse response;
  response.set_handle_type(*type);
  response.set_handle(std::move(handle.bytes));
  response.set_gpu_uuid(bank.facts().gpu_uuid);
  return response;
}

template <typename Action>
class AtExit {
 public:
  explicit AtExit(Action action) : action_(std::move(action)) {}
  ~AtExit() { action_(); }

 private:
  Action action_;
};

}  // namespace

struct Broker::Call {
  ClientId client;
  const v1::LeaseRequest& request;
  const Cancelled& cancelled;
  Deadline deadline;
};

Broker::Broker(const Catalog& catalog)
    : catalog_(catalog),
      reaper_(
          [this](SegmentId segment) {
            const Lock lock(mutex_);
            ledger_.Linger(segment);
          },
          [this](SegmentId segment) {
            const Lock lock(mutex_);
            ledger_.Free(segment);
            changed_.notify_all();
          }) {
  for (BankId id = 0; id < catalog.size(); ++id) {
    ledger_.AddBank(catalog.bank(id).facts().capacity, catalog.bank(id).facts().granularity);
  }
}

Broker::Admission Broker::Connect(Identity identity, std::shared_ptr<const Fd> socket) {
  const Lock lock(mutex_);
  const ClientId client = roster_.Add(std::move(identity), std::move(socket));
  return {client, roster_.Get(client).token};
}

void Broker::Disconnect(ClientId client) {
  Lock lock(mutex_);
  const std::string label = Label(roster_.Get(client).identity);
  const std::vector<LeaseId> leases = ledger_.LeasesOf(client);
  for (const LeaseId lease : leases) End(client, lease);
  roster_.Remove(client);
  changed_.notify_all();
  lock.unlock();
  spdlog::debug("{} has gone, ending {} leases", label, leases.size());
}

void Broker::Report(ClientId client, const v1::Report& report) {
  const Lock lock(mutex_);
  roster_.Record(client, report, catalog_.size());
  changed_.notify_all();
}

ClientId Broker::Authenticate(const std::string& token) const {
  const Lock lock(mutex_);
  return roster_.Authenticate(token);
}

v1::LeaseResponse Broker::Lease(ClientId client, const v1::LeaseRequest& request,
                                const Cancelled& cancelled) {
  Validate(request);
  const Call call{client, request, cancelled, Clock::now() + kLeaseWait};
  const std::pair key(client, request.lease_id());
  Lock lock(mutex_);
  if (roster_.Get(client).identity.observer) {
    Fail(Code::kPermission, "this client connected as an observer, and may not lease");
  }
  // A retry waits for the call that it repeats, and then finds its lease.
  while (in_progress_.contains(key) && Clock::now() < call.deadline) Pause(lock, call);
  if (in_progress_.contains(key) || in_progress_.size() >= kMaxLeasesInProgress) {
    Fail(Code::kUnavailable, "the daemon is busy with {} leases. Try again", in_progress_.size());
  }
  in_progress_.insert(key);
  const AtExit done([&] {
    if (!lock) lock.lock();
    in_progress_.erase(key);
    changed_.notify_all();
  });

  const std::optional<SegmentId> earlier = ledger_.Find(client, request.lease_id());
  const SegmentId id = earlier ? *earlier : Grant(lock, call);
  const Ledger::Entry entry = ledger_.entry(id);
  const std::shared_ptr<const Segment> segment = segments_.at(id);
  const std::shared_ptr<const Fd> socket = roster_.Get(client).socket;
  lock.unlock();
  try {
    v1::LeaseResponse response = Deliver(catalog_.bank(entry.bank), *segment, *socket, request);
    response.set_bank_id(entry.bank);
    response.set_size_bytes(entry.size);
    return response;
  } catch (...) {
    // The client may be using a segment that it was given before.
    if (!earlier) Release(client, request.lease_id());
    throw;
  }
}

SegmentId Broker::Grant(Lock& lock, const Call& call) {
  const v1::LeaseRequest& request = call.request;
  std::vector<BankId> chain = catalog_.Chain(catalog_.Find(std::to_string(request.bank_id())));
  if (request.has_overflow_limit() && request.overflow_limit() < chain.size()) {
    chain.resize(request.overflow_limit() + 1);
  }
  std::string refusals;
  size_t refused = 0;
  for (const BankId bank : chain) {
    lock.unlock();
    std::string reason = Mismatch(catalog_.bank(bank), request);
    lock.lock();
    if (!reason.empty() && bank == chain.front()) {
      Fail(Code::kUnsupported, "bank {} cannot be used: {}. Choose another bank",
           Quote(catalog_.name(bank)), reason);
    }
    try {
      if (reason.empty()) return GrantFrom(lock, call, bank);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory) throw;
      reason = failure.what();
    }
    if (++refused > kMaxRefusalsListed) continue;
    refusals += fmt::format("{}bank {} cannot lease {}: {}.\n", refusals.empty() ? "" : "Overflow ",
                            Quote(catalog_.name(bank)), FormatSize(request.least_bytes()), reason);
  }
  if (refused > kMaxRefusalsListed) {
    refusals += fmt::format("Nor can {} more.\n", refused - kMaxRefusalsListed);
  }
  Fail(Code::kOutOfMemory,
       "{}Free tensors, set overflow on bank {}, or raise its size in mtierd's configuration",
       refusals, Quote(catalog_.name(chain.back())));
}

SegmentId Broker::GrantFrom(Lock& lock, const Call& call, BankId bank) {
  const uint64_t least = call.request.least_bytes();
  const auto attempt = [&](uint64_t preferred) {
    const auto size = [&] { return ledger_.SizeGrant(bank, least, preferred); };
    if (size() == 0 && least <= ledger_.account(bank).capacity) {
      Reclaim(lock, call, {bank}, [&] { return size() > 0; });
    }
    if (size() == 0) throw Failure(Code::kOutOfMemory, Shortage(bank, least));
    return size();
  };
  const uint64_t size = attempt(call.request.preferred_bytes());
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
  Reclaim(lock, call, rivals, [] { return false; });
  return Make(lock, call, bank, attempt(least));
}

SegmentId Broker::Make(Lock& lock, const Call& call, BankId bank, uint64_t size) {
  const LeaseId lease = call.request.lease_id();
  roster_.Get(call.client);  // it may have gone while the lock was released
  if (ledger_.LeaseCount(call.client) >= kMaxLeasesOfClient) {
    Fail(Code::kOutOfMemory, "this client is at the limit of {} leases", kMaxLeasesOfClient);
  }
  const SegmentId id = ledger_.Lease(call.client, lease, bank, size);
  lock.unlock();
  std::shared_ptr<Segment> segment;
  try {
    segment = catalog_.bank(bank).Create(size);
  } catch (...) {
    lock.lock();
    ledger_.End(call.client, lease);
    ledger_.Free(id);
    changed_.notify_all();
    throw;
  }
  const bool cancelled = call.cancelled();
  lock.lock();
  if (cancelled || ledger_.Find(call.client, lease) != id) {
    ledger_.End(call.client, lease);
    reaper_.Add(id, std::move(segment));
    Fail(Code::kUnavailable, "the lease was given up while its segment was being made");
  }
  segments_[id] = std::move(segment);
  return id;
}

void Broker::Reclaim(Lock& lock, const Call& call, const std::vector<BankId>& banks,
                     const std::function<bool()>& enough) {
  std::set<ClientId> holders;
  for (const BankId bank : banks) {
    for (const auto& [client, bytes] : ledger_.holders(bank)) holders.insert(client);
  }
  const Roster::Question question = roster_.Ask({holders.begin(), holders.end()}, banks);
  const auto ending = [this](BankId bank) { return ledger_.account(bank).ending > 0; };
  while (!enough() &&
         (roster_.Awaits(question) || std::any_of(banks.begin(), banks.end(), ending)) &&
         Clock::now() < call.deadline) {
    Pause(lock, call);
  }
}

void Broker::Pause(Lock& lock, const Call& call) {
  changed_.wait_for(lock, kWaitSlice);
  lock.unlock();
  const bool cancelled = call.cancelled();
  lock.lock();
  if (cancelled) Fail(Code::kUnavailable, "the call was cancelled");
}

std::string Broker::Shortage(BankId bank, uint64_t least) const {
  const Ledger::Account& account = ledger_.account(bank);
  if (least > account.capacity) return "its whole size is " + FormatSize(account.capacity);
  std::string text =
      fmt::format("{} of {} are leased", FormatSize(account.leased), FormatSize(account.capacity));
  const auto& holders = ledger_.holders(bank);
  const auto largest = std::max_element(holders.begin(), holders.end(),
                                        [](auto& a, auto& b) { return a.second < b.second; });
  if (largest != holders.end()) {
    text += fmt::format(" (largest: {}, {})", Label(roster_.Get(largest->first).identity),
                        FormatSize(largest->second));
  }
  if (account.lingering > 0) {
    text += fmt::format("; {} are still mapped by forked children of earlier clients",
                        FormatSize(account.lingering));
  }
  return text;
}

void Broker::Release(ClientId client, LeaseId lease) {
  const Lock lock(mutex_);
  End(client, lease);
}

void Broker::End(ClientId client, LeaseId lease) {
  const std::optional<SegmentId> id = ledger_.End(client, lease);
  if (!id) return;
  roster_.HeardFrom(client);
  // One that is still being made is handed to the reaper by its maker.
  if (auto made = segments_.extract(*id)) reaper_.Add(*id, std::move(made.mapped()));
}

v1::Bank Broker::Describe(BankId bank) const {
  Lock lock(mutex_);
  const Ledger::Account account = ledger_.account(bank);
  lock.unlock();
  return catalog_.Describe(bank, account);
}

v1::ListClientsResponse Broker::ListClients() {
  Lock lock(mutex_);
  std::vector<ClientId> holders;
  for (const auto& [client, member] : roster_.members()) {
    if (ledger_.LeaseCount(client) > 0) holders.push_back(client);
  }
  const Roster::Question question = roster_.Ask(holders, {});
  changed_.wait_for(lock, kReportWait, [&] { return !roster_.Awaits(question); });

  v1::ListClientsResponse response;
  for (const auto& [id, member] : roster_.members()) {
    if (member.identity.observer) continue;
    v1::Client& client = *response.add_clients();
    client.set_pid(member.identity.pid);
    client.set_uid(member.identity.uid);
    client.set_job(member.identity.job);
    client.set_command(member.identity.command);
    for (BankId bank = 0; bank < catalog_.size(); ++bank) {
      const auto leased = ledger_.holders(bank).find(id);
      if (leased == ledger_.holders(bank).end()) continue;
      const auto active = member.active_bytes.find(bank);
      v1::Holding& holding = *client.add_holdings();
      holding.set_bank_id(bank);
      holding.set_leased_bytes(leased->second);
      if (active != member.active_bytes.end()) {
        holding.set_active_bytes(std::min(active->second, leased->second));
      }
    }
  }
  return response;
}

size_t Broker::ClientCount() const {
  const Lock lock(mutex_);
  return std::count_if(roster_.members().begin(), roster_.members().end(),
                       [](const auto& entry) { return !entry.second.identity.observer; });
}

}  // namespace mtier::daemon
