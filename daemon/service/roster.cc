#include "daemon/service/roster.h"

#include <cerrno>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/random.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::daemon {
namespace {

bool Owes(const Roster::Member& member) { return member.asked > member.answered; }

bool Silent(const Roster::Member& member) {
  return Owes(member) && Clock::now() - member.silent_since > Roster::kPatience;
}

}  // namespace

std::string ProgramOf(const Identity& identity) {
  return identity.command.substr(0, identity.command.find(' '));
}

std::string Label(const Identity& identity) {
  const std::string program = ProgramOf(identity);
  const std::string name =
      identity.job.empty() ? program.substr(program.rfind('/') + 1) : identity.job;
  return fmt::format("pid {} {}", identity.pid, Quote(name));
}

std::string NewToken() { return fmt::format("{:016x}{:016x}", RandomId(), RandomId()); }

ClientId Roster::Add(Identity identity, std::shared_ptr<const Fd> socket) {
  const ClientId client = ++last_client_;
  const std::string token = NewToken();
  members_[client] = {.identity = std::move(identity), .token = token, .socket = std::move(socket)};
  tokens_[token] = client;
  return client;
}

void Roster::Remove(ClientId client) {
  tokens_.erase(Get(client).token);
  members_.erase(client);
}

std::optional<ClientId> Roster::FindToken(const std::string& token) const {
  const auto found = tokens_.find(token);
  return found == tokens_.end() ? std::nullopt : std::optional(found->second);
}

ClientId Roster::Authenticate(const std::string& token) const {
  const std::optional<ClientId> client = FindToken(token);
  if (!client) {
    Fail(Code::kPermission,
         "this call needs the token of an open connection to the side socket (the socket's path "
         "plus \"{}\") as the metadata \"{}\"",
         kSideSocketSuffix, kTokenHeader);
  }
  return *client;
}

const Roster::Member& Roster::Get(ClientId client) const {
  const auto found = members_.find(client);
  if (found == members_.end()) Fail(Code::kUnavailable, "the client's side socket has closed");
  return found->second;
}

Roster::Question Roster::Ask(const std::vector<ClientId>& clients,
                             const std::vector<BankId>& trim) {
  Question question{.sequence = ++last_sequence_};
  v1::DaemonPacket packet;
  packet.mutable_notice()->set_sequence(question.sequence);
  for (const BankId bank : trim) packet.mutable_notice()->add_trim_bank_ids(bank);
  for (const ClientId client : clients) {
    Member& member = members_.at(client);
    if (Silent(member) && !member.missed_reload) continue;
    packet.mutable_notice()->set_reloaded(member.missed_reload);
    const int error = SendPacket(member.socket->get(), packet.SerializeAsString());
    if (error == 0) member.missed_reload = false;
    // A closed socket is a client about to be removed, and its leases are worth waiting for.
    if (error != 0 && error != EPIPE && error != ECONNRESET && !Owes(member)) continue;
    if (!Owes(member)) member.silent_since = Clock::now();
    if (error != EAGAIN) member.asked = question.sequence;
    question.clients.push_back(client);
  }
  return question;
}

void Roster::AnnounceReload(const std::vector<BankId>& trim) {
  std::vector<ClientId> clients;
  for (auto& [client, member] : members_) {
    member.missed_reload = !member.identity.observer;
    if (member.missed_reload) clients.push_back(client);
  }
  Ask(clients, trim);
}

bool Roster::Awaits(const Question& question) const {
  for (const ClientId client : question.clients) {
    const auto found = members_.find(client);
    if (found == members_.end()) continue;
    const Member& member = found->second;
    if (member.answered < question.sequence && Owes(member) && !Silent(member)) return true;
  }
  return false;
}

void Roster::Record(ClientId client, const v1::Report& report, BankId bank_count) {
  Member& member = members_.at(client);
  member.active_bytes.clear();
  for (const v1::Holding& holding : report.holdings()) {
    if (holding.bank_id() >= bank_count) continue;
    member.active_bytes[holding.bank_id()] = holding.active_bytes();
    if (holding.written_bytes() > 0 || holding.read_bytes() > 0) {
      member.moved[holding.bank_id()].Add(holding);
    }
  }
  if (report.sequence() > member.answered) {
    member.answered = std::min(report.sequence(), member.asked);
    HeardFrom(client);
  }
  if (member.missed_reload) Ask({client}, {});
}

void Roster::HeardFrom(ClientId client) {
  if (const auto found = members_.find(client); found != members_.end()) {
    found->second.silent_since = Clock::now();
  }
}

}  // namespace mtier::daemon
