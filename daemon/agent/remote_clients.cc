#include "daemon/agent/remote_clients.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>

#include "common/threads.h"

namespace mtier::daemon::agent {
namespace {

constexpr size_t kMaxRemoteClients = 4096;
constexpr size_t kMaxControlConnections = 4;
// Beyond the grace period, for a client to see that the network is back and to connect again.
constexpr std::chrono::seconds kTimeToReconnect{2};

[[noreturn]] void FailSuperseded() {
  Fail(Code::kUnavailable, "a later connection of this client has taken this one's place");
}

}  // namespace

bool RemoteClientTable::Client::CanExpire() const {
  return active_calls == 0 && std::ranges::none_of(connections, &Connection::is_control);
}

void RemoteClientTable::Client::SetSession(std::shared_ptr<ClientSession> next) {
  session = std::move(next);
  for (const Connection* connection : connections) {
    if (connection->is_control()) eventfd_write(connection->wakeup_fd(), 1);
  }
}

RemoteClientTable::Connection::Connection(RemoteClientTable& table, const v1::AgentHello& hello,
                                          int socket)
    : table_(table),
      hello_(hello),
      socket_(socket),
      wakeup_(is_control() ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1) {
  if (is_control() && !wakeup_) {
    Fail(Code::kUnavailable, "the agent cannot take a control connection: {}", ErrnoText(errno));
  }
  const MutexLock lock(table.mutex_);
  Client& client = table.FindOrAdd(client_id());
  if (hello.epoch() < client.epoch) FailSuperseded();
  client.epoch = hello.epoch();
  stalls_ = &client.stalls;
  table.Supersede(client, *this);
  client.connections.push_back(this);
  while (std::ranges::any_of(client.connections, &Connection::superseded_)) {
    if (superseded_ || HasEnded(socket_)) {
      table.Remove(*this);
      FailSuperseded();
    }
    table.connection_removed_.wait_for(table.mutex_, kWaitSlice);
  }
}

RemoteClientTable::Connection::~Connection() {
  const MutexLock lock(table_.mutex_);
  table_.Remove(*this);
}

RemoteClientTable::ActiveCall::ActiveCall(RemoteClientTable& table, std::string id,
                                          const Identity& identity)
    : table_(table), id_(std::move(id)) {
  const MutexLock lock(table.mutex_);
  Client& client = table.FindOrAdd(id_);
  if (!client.session) client.SetSession(std::make_shared<ClientSession>(table.service_, identity));
  session_ = client.session;
  first_lease_ = session_->Leases().empty();
  ++client.active_calls;
}

RemoteClientTable::ActiveCall::~ActiveCall() {
  const MutexLock lock(table_.mutex_);
  Client& client = table_.clients_[id_];
  --client.active_calls;
  // Only the reply to its first lease tells a client where to open a control connection.
  first_lease_ ? table_.StartGrace(client) : table_.ScheduleExpiry(client);
}

RemoteClientTable::RemoteClientTable(Service& service, const Settings& settings)
    : service_(service),
      settings_(settings),
      expirer_(StartThread("agent-expiry", [this] { RunExpirer(); })) {}

RemoteClientTable::~RemoteClientTable() {
  Stop();
  expirer_.join();
}

std::shared_ptr<ClientSession> RemoteClientTable::Find(const std::string& id) const {
  const MutexLock lock(mutex_);
  const auto found = clients_.find(id);
  return found == clients_.end() ? nullptr : found->second.session;
}

void RemoteClientTable::Release(const std::string& id, const v1::ReleaseRequest& request) const {
  if (const std::shared_ptr<ClientSession> session = Find(id)) {
    for (const LeaseId lease : request.lease_ids()) session->Release(lease);
  }
}

void RemoteClientTable::EndSession(const std::string& id) {
  const MutexLock lock(mutex_);
  const auto found = clients_.find(id);
  if (found == clients_.end() || !found->second.session) return;
  const std::shared_ptr<ClientSession> session = found->second.session;
  found->second.SetSession(nullptr);
  const MutexUnlock unlock(mutex_);
  session->End();
}

void RemoteClientTable::Stop() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  expiry_changed_.notify_one();
  std::vector<std::string> ids;
  ids.reserve(clients_.size());
  for (const auto& [id, client] : clients_) ids.push_back(id);
  const MutexUnlock unlock(mutex_);
  for (const std::string& id : ids) EndSession(id);
}

RemoteClientTable::Client& RemoteClientTable::FindOrAdd(const std::string& id) {
  if (stopping_) Fail(Code::kUnavailable, "the agent is stopping");
  if (const auto found = clients_.find(id); found != clients_.end()) return found->second;
  if (clients_.size() >= kMaxRemoteClients) {
    // Short-lived clients must not fill the table with their epochs.
    std::erase_if(clients_, [](const auto& entry) {
      return !entry.second.session && entry.second.connections.empty() && entry.second.CanExpire();
    });
  }
  if (clients_.size() >= kMaxRemoteClients) {
    Fail(Code::kOutOfMemory, "the agent is at its limit of {} clients. End some",
         kMaxRemoteClients);
  }
  Client& added = clients_[id];
  StartGrace(added);
  return added;
}

void RemoteClientTable::Supersede(const Client& client, const Connection& added) const {
  const auto supersede = [](Connection* connection) {
    connection->superseded_ = true;
    ShutDown(connection->socket_);
  };
  std::vector<Connection*> same_role;
  for (Connection* other : client.connections) {
    if (other->hello_.epoch() < added.hello_.epoch()) supersede(other);
    if (!other->superseded_ && other->is_control() == added.is_control())
      same_role.push_back(other);
  }
  if (same_role.size() < (added.is_control() ? kMaxControlConnections : settings_.queue_depth))
    return;
  // The client has closed one, though the agent may never hear of it. A refusal would lock it out.
  supersede(std::ranges::min(same_role, {}, [](const Connection* other) {
    return HasEnded(other->socket_) ? Deadline::min() : other->last_active_.load();
  }));
}

void RemoteClientTable::Remove(Connection& connection) {
  Client& client = clients_[connection.client_id()];
  client.connections.remove(&connection);
  // A client with no session is kept for a while too, for its epoch.
  if (connection.is_control() || !client.session) StartGrace(client);
  connection_removed_.notify_all();
}

void RemoteClientTable::StartGrace(Client& client) {
  client.expiry = Clock::now() + settings_.grace + kTimeToReconnect;
  ScheduleExpiry(client);
}

void RemoteClientTable::ScheduleExpiry(const Client& client) {
  if (client.expiry >= next_expiry_ || !client.CanExpire()) return;
  next_expiry_ = client.expiry;
  expiry_changed_.notify_one();
}

void RemoteClientTable::RunExpirer() {
  const MutexLock lock(mutex_);
  while (!stopping_) {
    const Deadline now = Clock::now();
    next_expiry_ = Deadline::max();
    std::vector<std::shared_ptr<ClientSession>> expired;
    for (auto entry = clients_.begin(); entry != clients_.end();) {
      Client& client = entry->second;
      const bool due = client.CanExpire() && client.expiry <= now;
      if (!due) ScheduleExpiry(client);
      if (due && client.session) expired.push_back(std::move(client.session));
      entry = due && client.connections.empty() ? clients_.erase(entry) : std::next(entry);
    }
    if (expired.empty()) {
      expiry_changed_.wait_until(mutex_, Deadline(next_expiry_));
      continue;
    }
    const MutexUnlock unlock(mutex_);
    for (const std::shared_ptr<ClientSession>& session : std::exchange(expired, {})) {
      if (const size_t leases = session->Leases().size(); leases > 0) {
        log_.Warn(fmt::format("{} was away for longer than the grace period: ending {} leases",
                              session->label(), leases));
      }
      session->End();
    }
  }
}

}  // namespace mtier::daemon::agent
