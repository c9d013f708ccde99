#include "daemon/service/administration.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/gpu_uuid.h"
#include "common/text.h"
#include "daemon/service/revise.h"

namespace mtier::daemon {
namespace {

constexpr std::chrono::milliseconds kReportWait{500};
// Longer than a silent client is waited for, so that one of those does not use it all.
constexpr std::chrono::seconds kTrimWait{5};

}  // namespace

v1::FindBankResponse Administration::FindBank(const Identity& client,
                                              const v1::FindBankRequest& request) const {
  const auto catalog = state_.catalog();
  const Credentials& who = client.credentials;
  const auto node = request.has_numa_node() ? std::optional(request.numa_node()) : std::nullopt;
  const auto usable = [&](BankId bank) { return catalog->access().Admits(who, bank); };
  const std::optional<BankId> first =
      request.bank().empty() ? catalog->Choose(node, usable) : catalog->Find(request.bank());
  if (!first) {
    Fail(Code::kPermission,
         "uid {} may use no bank: this process is in none of their allow_groups. Join one of those "
         "groups and log in again",
         who.uid);
  }
  const std::vector<BankId> chain = catalog->OverflowChain(*first, who);
  if (!client.via_agent) catalog->Refresh(chain);
  v1::FindBankResponse response;
  for (const BankId bank : chain) *response.add_banks() = Describe(bank);
  return response;
}

v1::Bank Administration::Describe(BankId bank) const {
  const MutexLock lock(state_.mutex);
  const Ledger::Account account = state_.ledger.account(bank);
  const BankCounters counters = state_.counters[bank];
  const MutexUnlock unlock(state_.mutex);
  v1::Bank described = state_.catalog()->Describe(bank, account);
  described.set_written_bytes(counters.written_bytes);
  described.set_read_bytes(counters.read_bytes);
  return described;
}

Administration::BankFigures Administration::FiguresOf(BankId bank) const {
  const MutexLock lock(state_.mutex);
  return {state_.counters.at(bank), state_.ledger.account(bank).leases,
          state_.ledger.BytesByUser(bank)};
}

v1::ListClientsResponse Administration::ListClients(const Credentials* who) {
  const bool sees_all = who != nullptr && state_.catalog()->access().Administers(*who);
  const MutexLock lock(state_.mutex);
  std::vector<ClientId> holders;
  for (const auto& [id, client] : state_.clients.all()) {
    if (state_.CountHeld(id) > 0 || !client.reported.empty()) holders.push_back(id);
  }
  ClientTable::PendingReports pending = state_.clients.Ask(holders, {});
  state_.mutex.Await(Clock::now() + kReportWait,
                     [&]() REQUIRES(state_.mutex) { return !state_.clients.Awaits(pending); });

  v1::ListClientsResponse response;
  for (const auto& [id, client] : state_.clients.all()) {
    const Identity& identity = client.identity;
    if (identity.observer) continue;
    v1::Client& listed = *response.add_clients();
    listed.set_id(id);
    listed.set_pid(identity.pid);
    listed.set_uid(identity.credentials.uid);
    listed.set_job(identity.job);
    const bool sees_arguments = sees_all || (who != nullptr && who->uid == listed.uid());
    listed.set_command(sees_arguments ? identity.command : identity.program());
    for (BankId bank = 0; bank < state_.counters.size(); ++bank) {
      const uint64_t leased = state_.ledger.UsageOf({.client = id}, bank).client;
      const auto reported = client.reported.find(bank);
      v1::Holding holding = reported == client.reported.end() ? v1::Holding() : reported->second;
      if (leased == 0 && holding.written_bytes() == 0 && holding.read_bytes() == 0) continue;
      holding.set_bank_id(bank);
      holding.set_leased_bytes(leased);
      holding.set_active_bytes(std::min(holding.active_bytes(), leased));
      *listed.add_holdings() = std::move(holding);
    }
  }
  return response;
}

size_t Administration::CountClients() const {
  const MutexLock lock(state_.mutex);
  return std::ranges::count_if(state_.clients.all(),
                               [](const auto& entry) { return !entry.second.identity.observer; });
}

uint64_t Administration::Trim(const CallContext& call, const std::string& bank) {
  const auto catalog = state_.catalog();
  catalog->access().RequireAdministrator(call.client.credentials, "trim other clients' caches");
  const std::vector<BankId> banks =
      bank.empty() ? catalog->ids() : std::vector{catalog->Find(bank)};
  const auto leased = [&]() REQUIRES(state_.mutex) {
    uint64_t bytes = 0;
    for (const BankId id : banks) bytes += state_.ledger.account(id).leased;
    return bytes;
  };
  const MutexLock lock(state_.mutex);
  const uint64_t before = leased();
  state_.Reclaim(call, Clock::now() + kTrimWait, state_.Holders(banks), banks,
                 [] { return false; });
  return before - std::min(before, leased());
}

v1::Bank Administration::Resize(const CallContext& call, const v1::ResizeRequest& request) {
  state_.catalog()->access().RequireAdministrator(call.client.credentials, "resize a bank");
  const BankId bank = state_.catalog()->Find(request.bank());
  {
    const MutexLock reconfiguring(state_.reconfiguring);
    const auto catalog = state_.catalog();
    const std::string name = Quote(catalog->name(bank));
    if (catalog->retired(bank)) {
      Fail(Code::kInvalidArgument, "bank {} has left the configuration. Add it there, and reload",
           name);
    }
    const uint64_t capacity =
        catalog->bank(bank).Measure({"size", request.size(), "cannot resize bank " + name});
    catalog->bank(bank).Resize(capacity);
    spdlog::info("uid {} resized bank {} to {}", call.client.credentials.uid, name,
                 FormatSize(capacity));
    const MutexLock lock(state_.mutex);
    state_.SetCapacity(bank, capacity);
  }
  const auto fits = [&]()
                        REQUIRES(state_.mutex) { return !state_.ledger.account(bank).overfull(); };
  if (const MutexLock lock(state_.mutex); !fits()) {
    state_.Reclaim(call, Clock::now() + kTrimWait, state_.Holders({bank}), {bank}, fits);
  }
  return Describe(bank);
}

void Administration::Reload(const Config& config) {
  const MutexLock reconfiguring(state_.reconfiguring);
  const BankId open_banks = state_.catalog()->size();
  const Catalog next = Revise(*state_.catalog(), config);
  recovery_.AdoptWithNewBanks(next);

  // Nothing is refused from here on.
  for (BankId id = 0; id < open_banks; ++id) {
    next.bank(id).Reconfigure(next.config.banks[id].settings, next.slots[id].capacity);
  }
  {
    const MutexLock lock(state_.mutex);
    std::vector<BankId> overfull;
    for (const BankId id : next.ids()) {
      state_.SetCapacity(id, next.slots[id].capacity);
      if (state_.ledger.account(id).overfull()) overfull.push_back(id);
    }
    state_.clients.AnnounceReload(overfull);
  }
  recovery_.RecordGroups();
  for (BankId place = 0; place < config.banks.size(); ++place) {
    const std::string& name = config.banks[place].name;
    if (next.Find(name) == place) continue;
    spdlog::warn("bank {} is number {} now, and {} after a restart. Have programs use its name",
                 Quote(name), next.Find(name), place);
  }
}

bool Administration::BringOnline(const Catalog& basis, BankId id,
                                 const std::shared_ptr<Bank>& opened) {
  const MutexLock reconfiguring(state_.reconfiguring);
  if (&basis != state_.catalog().get() || basis.retired(id)) return false;
  const BankFacts& facts = opened->facts();
  Catalog next = basis;
  next.slots[id].bank = opened;
  next.slots[id].capacity = facts.capacity;
  next.LimitsAt(id, facts.capacity);  // throws for a quota that is too small
  OfflineGpuBank& placeholder = *basis.slots[id].placeholder;
  // Readers are told the bank's GPU as the share's.
  const std::string& stored_on = placeholder.facts().gpu_uuid;
  const MutexLock lock(state_.mutex);
  if (!stored_on.empty() && stored_on != facts.gpu_uuid && state_.ledger.account(id).shared > 0) {
    Fail(Code::kUnavailable,
         "its shares are on {}, and its device is now {}. Remove them, or restart mtierd",
         FormatGpuUuid(stored_on), FormatGpuUuid(facts.gpu_uuid));
  }
  state_.Adopt(std::move(next));
  placeholder.ForwardTo(*opened);
  state_.ledger.SetGranularity(id, facts.granularity);
  state_.SetCapacity(id, facts.capacity);
  return true;
}

}  // namespace mtier::daemon
