// The connected clients: who each is, and which notices it has yet to answer. Its owner serialises
// access. Nothing here waits for a client.
//
// A client has at most one unanswered notice. What it is asked meanwhile merges into the next.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/banks/remote_shares.h"
#include "daemon/service/client_channel.h"

namespace mtier::daemon {

/// `pid 4121 "llama-ft"`. Anyone may be shown it.
std::string Label(const Identity& identity);

/// Random, in hexadecimal.
std::string NewToken();

/// A client's hold on a share at an agent. The ledger knows nothing of it.
struct RemoteHold {
  ShareKey key;
  BankId bank = 0;
  std::shared_ptr<RemoteShareSegment> segment;
};

class ClientTable {
 public:
  struct Client {
    Identity identity;
    std::string token;
    std::shared_ptr<ClientChannel> channel;
    /// Its active bytes as last reported, and all that it has moved.
    std::map<BankId, v1::Holding> reported;
    std::map<LeaseId, RemoteHold> remote_holds;
    /// Its latest shares, and the leases that they were, for a retry whose reply was lost.
    std::deque<std::pair<LeaseId, v1::Share>> published;

    // The sequence numbers of notices.
    uint64_t asked = 0;
    uint64_t sent = 0;
    uint64_t answered = 0;
    Deadline silent_since;  // meaningful while sent > answered
    // What the next notice is to say.
    std::set<BankId> trim;
    bool reloaded = false;
  };

  /// The clients that may yet answer a notice.
  struct PendingReports {
    uint64_t sequence = 0;
    std::vector<ClientId> clients;
  };

  /// Gives it an id and a token.
  const Client& Add(Identity identity, std::shared_ptr<ClientChannel> channel);
  void Remove(ClientId id);

  /// Null if no client has it.
  const Client* FindToken(const std::string& token) const;
  /// Throws Failure if the client has gone.
  Client& Get(ClientId id);
  const std::map<ClientId, Client>& all() const { return clients_; }

  /// Asks `clients` to release what they cache in the banks of `trim`, and to report.
  PendingReports Ask(const std::vector<ClientId>& clients, const std::vector<BankId>& trim);
  /// Tells every client, now or when it next answers, and asks it as above.
  void AnnounceReload(const std::vector<BankId>& trim);
  /// Whether an answer is still worth waiting for. Drops clients from `pending` as they answer.
  bool Awaits(PendingReports& pending) const;
  /// Takes note of a report on the notices up to `sequence`.
  void Answered(ClientId id, uint64_t sequence);

 private:
  std::map<ClientId, Client> clients_;
  std::unordered_map<std::string, ClientId> tokens_;
  ClientId last_id_ = 0;
  uint64_t last_sequence_ = 0;
};

}  // namespace mtier::daemon
