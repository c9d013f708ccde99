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
  std::map<BankId, v1::Holding>& reported = state.clients.Get(client).reported;
  for (auto& [bank, totals] : reported) totals.clear_active_bytes();
  for (const v1::Holding& holding : report.holdings()) {
    if (holding.bank_id() >= state.counters.size()) continue;
    v1::Holding& totals = reported[holding.bank_id()];
    totals.set_active_bytes(holding.active_bytes());
    totals.set_written_bytes(totals.written_bytes() + holding.written_bytes());
    totals.set_read_bytes(totals.read_bytes() + holding.read_bytes());
    state.counters[holding.bank_id()].written_bytes += holding.written_bytes();
    state.counters[holding.bank_id()].read_bytes += holding.read_bytes();
  }
  const auto banks = catalog();
  for (const v1::AgentPath& path : report.paths()) {
    if (const std::optional<BankId> bank = banks->Recognise(path.bank(), v1::BANK_KIND_DPU)) {
      banks->bank(*bank).NotePath(client, path.fallback());
    }
  }
  state.clients.Answered(client, report.sequence());
  state.mutex.Notify();
}

std::optional<Identity> Service::FindClient(const std::string& token) const {
  const MutexLock lock(state.mutex);
  const ClientTable::Client* client = state.clients.FindToken(token);
  return client == nullptr ? std::nullopt : std::optional(client->identity);
}

}  // namespace mtier::daemon
