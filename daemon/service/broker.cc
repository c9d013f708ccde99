#include "daemon/service/broker.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <numeric>

#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxLeasesOfClient = 8192;
// Longer than the roster's patience, so that one stopped client does not use it all.
constexpr auto kTrimWait = 5s;

}  // namespace

Broker::Turn::Turn(Broker& broker, Lock& lock, ClientId client, LeaseId lease,
                   const Patience& patience)
    : broker_(broker), lock_(lock), key_(client, lease) {
  auto& turns = broker.in_progress_;
  while (turns.contains(key_) && Clock::now() < patience.deadline) broker.Pause(lock, patience);
  if (turns.contains(key_) || turns.size() >= kMaxLeasesInProgress) {
    Fail(Code::kUnavailable, "the daemon is busy with {} leases. Try again", turns.size());
  }
  turns.insert(key_);
}

Broker::Turn::~Turn() {
  if (!lock_) lock_.lock();
  broker_.in_progress_.erase(key_);
  broker_.changed_.notify_all();
}

Broker::Broker(Catalog& catalog, DescriptorStore& store)
    : catalog_(catalog),
      store_(store),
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
  FollowCatalog();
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
  Reap(shares_.Disconnect(client));
  roster_.Remove(client);
  changed_.notify_all();
  lock.unlock();
  spdlog::debug("{} has gone, ending {} leases", label, leases.size());
}

ClientId Broker::Authenticate(const std::string& token) const {
  const Lock lock(mutex_);
  return roster_.Authenticate(token);
}

Credentials Broker::CredentialsOf(ClientId client) const {
  const Lock lock(mutex_);
  return roster_.Get(client).identity.credentials;
}

void Broker::RequireParticipant(ClientId client, std::string_view action) const {
  if (roster_.Get(client).identity.observer) {
    Fail(Code::kPermission, "this client connected as an observer, and may not {}", action);
  }
}

void Broker::RequireLeaseRoom(ClientId client) const {
  if (ledger_.LeaseCount(client) + shares_.HoldCount(client) >= kMaxLeasesOfClient) {
    Fail(Code::kOutOfMemory, "this client is at the limit of {} leases and attached shares",
         kMaxLeasesOfClient);
  }
}

std::vector<BankId> Broker::Chain(BankId first, const Credentials& who) const {
  std::vector<BankId> chain = catalog_.Chain(first);
  std::erase_if(chain,
                [&](BankId bank) { return bank != first && !catalog_.access().Admits(who, bank); });
  return chain;
}

std::vector<ClientId> Broker::Holders(const std::vector<BankId>& banks) const {
  std::set<ClientId> holders;
  for (const BankId bank : banks) {
    for (const auto& [client, bytes] : ledger_.holders(bank)) holders.insert(client);
  }
  return {holders.begin(), holders.end()};
}

void Broker::Reclaim(Lock& lock, const Patience& patience, const std::vector<ClientId>& clients,
                     const std::vector<BankId>& banks, const std::function<bool()>& enough) {
  const Roster::Question question = roster_.Ask(clients, banks);
  for (const BankId bank : banks) tallies_[bank].reclaims += question.clients.empty() ? 0 : 1;
  const auto ending = [this](BankId bank) { return ledger_.account(bank).ending > 0; };
  while (!enough() &&
         (roster_.Awaits(question) || std::any_of(banks.begin(), banks.end(), ending)) &&
         Clock::now() < patience.deadline) {
    Pause(lock, patience);
  }
}

void Broker::Pause(Lock& lock, const Patience& patience) {
  changed_.wait_for(lock, kWaitSlice);
  lock.unlock();
  const bool cancelled = patience.cancelled();
  lock.lock();
  if (cancelled) Fail(Code::kUnavailable, "the call was cancelled");
}

void Broker::Release(ClientId client, LeaseId lease) {
  const Lock lock(mutex_);
  End(client, lease);
  storing_.erase({client, lease});
  Reap(shares_.Release(client, lease));
}

void Broker::End(ClientId client, LeaseId lease) {
  const std::optional<SegmentId> id = ledger_.End(client, lease);
  if (!id) return;
  roster_.HeardFrom(client);
  Reap({*id});
}

void Broker::Reap(const std::vector<SegmentId>& ended) {
  for (const SegmentId id : ended) {
    temporary_.erase(id);
    // One that is still being made is handed to the reaper by its maker.
    if (auto made = segments_.extract(id)) reaper_.Add(id, std::move(made.mapped()));
  }
}

uint64_t Broker::Trim(ClientId client, const std::string& bank, const Cancelled& cancelled) {
  catalog_.access().RequireAdministrator(CredentialsOf(client), "trim other clients' caches");
  std::vector<BankId> banks(catalog_.size());
  std::iota(banks.begin(), banks.end(), 0);
  if (!bank.empty()) banks = {catalog_.Find(bank)};
  const auto leased = [&] {
    uint64_t bytes = 0;
    for (const BankId id : banks) bytes += ledger_.account(id).leased;
    return bytes;
  };
  Lock lock(mutex_);
  const uint64_t before = leased();
  Reclaim(lock, {cancelled, Clock::now() + kTrimWait}, Holders(banks), banks, [] { return false; });
  return before - std::min(before, leased());
}

v1::Bank Broker::Resize(ClientId client, const v1::ResizeRequest& request,
                        const Cancelled& cancelled) {
  const Credentials who = CredentialsOf(client);
  catalog_.access().RequireAdministrator(who, "resize a bank");
  const BankId bank = catalog_.Find(request.bank());
  const std::string name = Quote(catalog_.name(bank));
  Lock resizing(resizing_);
  if (catalog_.retired(bank)) {
    Fail(Code::kInvalidArgument, "bank {} has left the configuration. Add it there, and reload",
         name);
  }
  const uint64_t capacity =
      catalog_.bank(bank).Measure({"size", request.size(), "cannot resize bank " + name});
  const Ledger::Limits limits = catalog_.LimitsAt(bank, capacity);
  catalog_.bank(bank).Resize(capacity);
  spdlog::info("uid {} resized bank {} to {}", who.uid, name, FormatSize(capacity));
  Lock lock(mutex_);
  ledger_.SetLimits(bank, limits);
  resizing.unlock();
  changed_.notify_all();
  const auto fits = [&] { return ledger_.account(bank).leased <= ledger_.account(bank).capacity; };
  if (!fits()) Reclaim(lock, {cancelled, Clock::now() + kTrimWait}, Holders({bank}), {bank}, fits);
  lock.unlock();
  return Describe(bank);
}

v1::FindBankResponse Broker::FindBank(const std::string& token,
                                      const v1::FindBankRequest& request) const {
  // A caller with no token is told of every bank, as root is.
  Credentials who{.uid = 0};
  Lock lock(mutex_);
  if (const auto client = roster_.FindToken(token)) who = roster_.Get(*client).identity.credentials;
  lock.unlock();
  const auto node = request.has_numa_node() ? std::optional(request.numa_node()) : std::nullopt;
  const std::optional<BankId> first =
      request.bank().empty()
          ? catalog_.Choose(node, [&](BankId bank) { return catalog_.access().Admits(who, bank); })
          : catalog_.Find(request.bank());
  if (!first) {
    Fail(Code::kPermission,
         "uid {} may use no bank: this process is in none of their allow_groups. Join one of those "
         "groups and log in again",
         who.uid);
  }
  v1::FindBankResponse response;
  for (const BankId bank : Chain(*first, who)) *response.add_banks() = Describe(bank);
  return response;
}

}  // namespace mtier::daemon
