#include "daemon/service/service.h"

#include <spdlog/spdlog.h>

namespace mtier::daemon {

Service::Admission Service::Connect(Identity identity, std::shared_ptr<ClientChannel> channel) {
  const MutexLock lock(state.mutex);
  const ClientTable::Client& client = state.clients.Add(std::move(identity), std::move(channel));
  return {client.identity.id, client.token};
}

void Service::Disconnect(ClientId client) {
  const MutexLock lock(state.mutex);
  // First, so that whoever sees the leases end finds the agents' farewell already on its way.
  const auto banks = catalog();
  for (const Catalog::Slot& slot : banks->slots) slot.bank->ForgetClient(client);
  const std::string label = Label(state.clients.Get(client).identity);
  const std::vector<LeaseId> held = state.ledger.LeasesOf(client);
  for (const LeaseId lease : held) state.Release(client, lease);
  state.Reap(state.shares.Disconnect(client));
  state.clients.Remove(client);
  state.mutex.Notify();
  const MutexUnlock unlock(state.mutex);
  spdlog::debug("{} has gone, ending {} leases", label, held.size());
}

void Service::Report(ClientId client, const v1::Report& report) {
  const MutexLock lock(state.mutex);
  state.clients.Record(client, report, state.counters.size());
  for (const v1::Holding& holding : report.holdings()) {
    const BankId bank = holding.bank_id();
    if (bank < state.counters.size()) state.counters[bank].moved.Add(holding);
  }
  state.mutex.Notify();
}

std::optional<Identity> Service::FindClient(const std::string& token) const {
  const MutexLock lock(state.mutex);
  const ClientTable::Client* client = state.clients.FindToken(token);
  return client == nullptr ? std::nullopt : std::optional(client->identity);
}

}  // namespace mtier::daemon
