// What the broker knows of banks and clients, for listings and metrics.
#include <algorithm>

#include "daemon/service/broker.h"

namespace mtier::daemon {
namespace {

constexpr std::chrono::milliseconds kReportWait{500};

}  // namespace

void Broker::Report(ClientId client, const v1::Report& report) {
  const Lock lock(mutex_);
  roster_.Record(client, report, catalog_.size());
  for (const v1::Holding& holding : report.holdings()) {
    if (holding.bank_id() < tallies_.size()) tallies_[holding.bank_id()].moved.Add(holding);
  }
  changed_.notify_all();
}

v1::Bank Broker::Describe(BankId bank) const {
  Lock lock(mutex_);
  const Ledger::Account account = ledger_.account(bank);
  const Traffic moved = tallies_[bank].moved;
  lock.unlock();
  v1::Bank described = catalog_.Describe(bank, account);
  described.set_written_bytes(moved.written);
  described.set_read_bytes(moved.read);
  return described;
}

v1::ListClientsResponse Broker::ListClients(std::optional<ClientId> caller) {
  Lock lock(mutex_);
  std::vector<ClientId> holders;
  for (const auto& [client, member] : roster_.members()) {
    if (ledger_.LeaseCount(client) + shares_.HoldCount(client) > 0 || !member.moved.empty()) {
      holders.push_back(client);
    }
  }
  const Roster::Question question = roster_.Ask(holders, {});
  changed_.wait_for(lock, kReportWait, [&] { return !roster_.Awaits(question); });

  const Credentials* who = caller ? &roster_.Get(*caller).identity.credentials : nullptr;
  v1::ListClientsResponse response;
  for (const auto& [id, member] : roster_.members()) {
    if (member.identity.observer) continue;
    v1::Client& client = *response.add_clients();
    client.set_id(id);
    client.set_pid(member.identity.pid);
    client.set_uid(member.identity.credentials.uid);
    client.set_job(member.identity.job);
    const bool sees_arguments =
        who != nullptr && (who->uid == client.uid() || catalog_.access().Administers(*who));
    client.set_command(sees_arguments ? member.identity.command : ProgramOf(member.identity));
    for (BankId bank = 0; bank < catalog_.size(); ++bank) {
      const uint64_t leased = ledger_.UsageOf({.client = id}, bank).client;
      const auto moved = member.moved.find(bank);
      if (leased == 0 && moved == member.moved.end()) continue;
      v1::Holding& holding = *client.add_holdings();
      holding.set_bank_id(bank);
      holding.set_leased_bytes(leased);
      if (const auto active = member.active_bytes.find(bank); active != member.active_bytes.end()) {
        holding.set_active_bytes(std::min(active->second, leased));
      }
      if (moved == member.moved.end()) continue;
      holding.set_written_bytes(moved->second.written);
      holding.set_read_bytes(moved->second.read);
    }
  }
  return response;
}

size_t Broker::ClientCount() const {
  const Lock lock(mutex_);
  return std::count_if(roster_.members().begin(), roster_.members().end(),
                       [](const auto& entry) { return !entry.second.identity.observer; });
}

Broker::Tally Broker::TallyOf(BankId bank) const {
  const Lock lock(mutex_);
  Tally tally = tallies_.at(bank);
  tally.leases = ledger_.account(bank).leases;
  tally.user_bytes = ledger_.BytesByUser(bank);
  return tally;
}

}  // namespace mtier::daemon
