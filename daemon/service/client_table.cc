#include "daemon/service/client_table.h"

#include "common/random.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

// A client that has not answered for this long is stopped or stuck, and is not waited for.
constexpr std::chrono::seconds kAnswerTimeout{3};

bool OwesAnswer(const ClientTable::Client& client) { return client.sent > client.answered; }

bool IsSilent(const ClientTable::Client& client) {
  return OwesAnswer(client) && Clock::now() - client.silent_since > kAnswerTimeout;
}

void SendNextNotice(ClientTable::Client& client) {
  if (OwesAnswer(client) || client.sent == client.asked) return;
  v1::Notice notice;
  notice.set_sequence(client.asked);
  notice.mutable_trim_bank_ids()->Add(client.trim.begin(), client.trim.end());
  notice.set_reloaded(client.reloaded);
  if (!client.channel->SendNotice(notice)) return;
  client.sent = client.asked;
  client.silent_since = Clock::now();
  client.trim.clear();
  client.reloaded = false;
}

}  // namespace

std::string Label(const Identity& identity) {
  const std::string program = identity.program();
  const std::string name =
      identity.job.empty() ? program.substr(program.rfind('/') + 1) : identity.job;
  return fmt::format("pid {} {}", identity.pid, Quote(name));
}

std::string NewToken() { return fmt::format("{:016x}{:016x}", RandomId(), RandomId()); }

const ClientTable::Client& ClientTable::Add(Identity identity,
                                            std::shared_ptr<ClientChannel> channel) {
  const std::string token = NewToken();
  tokens_[token] = identity.id = ++last_id_;
  return clients_[last_id_] = {std::move(identity), token, std::move(channel)};
}

void ClientTable::Remove(ClientId id) {
  tokens_.erase(Get(id).token);
  clients_.erase(id);
}

const ClientTable::Client* ClientTable::FindToken(const std::string& token) const {
  const auto found = tokens_.find(token);
  return found == tokens_.end() ? nullptr : &clients_.at(found->second);
}

ClientTable::Client& ClientTable::Get(ClientId id) {
  const auto found = clients_.find(id);
  if (found == clients_.end()) Fail(Code::kUnavailable, "the client's side socket has closed");
  return found->second;
}

ClientTable::PendingReports ClientTable::Ask(const std::vector<ClientId>& clients,
                                             const std::vector<BankId>& trim) {
  PendingReports pending{.sequence = ++last_sequence_};
  for (const ClientId id : clients) {
    if (!clients_.contains(id)) continue;
    Client& client = clients_.at(id);
    if (IsSilent(client) && !client.reloaded) continue;
    client.asked = pending.sequence;
    client.trim.insert(trim.begin(), trim.end());
    SendNextNotice(client);
    pending.clients.push_back(id);
  }
  return pending;
}

void ClientTable::AnnounceReload(const std::vector<BankId>& trim) {
  std::vector<ClientId> participants;
  for (auto& [id, client] : clients_) {
    client.reloaded = !client.identity.observer;
    if (client.reloaded) participants.push_back(id);
  }
  Ask(participants, trim);
}

bool ClientTable::Awaits(PendingReports& pending) const {
  for (; !pending.clients.empty(); pending.clients.pop_back()) {
    const auto found = clients_.find(pending.clients.back());
    if (found == clients_.end()) continue;
    const Client& client = found->second;
    if (client.answered < pending.sequence && OwesAnswer(client) && !IsSilent(client)) return true;
  }
  return false;
}

void ClientTable::Answered(ClientId id, uint64_t sequence) {
  Client& client = Get(id);
  if (sequence >= client.sent) client.answered = client.sent;
  SendNextNotice(client);
}

}  // namespace mtier::daemon
