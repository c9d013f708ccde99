// The connected clients: who each is, and which notices it has yet to answer. Its owner serialises
// access. Nothing here waits for a client.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/clock.h"
#include "common/fd.h"
#include "daemon/ledger/ledger.h"
#include "daemon/policy/access.h"
#include "mtier/v1/side.pb.h"

namespace mtier::daemon {

struct Identity {
  uint32_t pid = 0;
  Credentials credentials;
  std::string job;
  std::string command;
  bool observer = false;
};

/// The command without its arguments, which often hold tokens.
std::string ProgramOf(const Identity& identity);

/// `pid 4121 "llama-ft"`. Anyone may be shown it.
std::string Label(const Identity& identity);

/// Random, in hexadecimal.
std::string NewToken();

/// Bytes moved into a bank, and out of it.
struct Traffic {
  void Add(const v1::Holding& reported) {
    written += reported.written_bytes();
    read += reported.read_bytes();
  }

  uint64_t written = 0;
  uint64_t read = 0;
};

class Roster {
 public:
  struct Member {
    Identity identity;
    std::string token;
    std::shared_ptr<const Fd> socket;
    std::map<BankId, uint64_t> active_bytes;
    std::map<BankId, Traffic> moved;
    bool missed_reload = false;
    uint64_t asked = 0;
    uint64_t answered = 0;
    Deadline silent_since;  // meaningful while asked > answered
  };

  /// A notice that was sent, to wait on.
  struct Question {
    uint64_t sequence = 0;
    std::vector<ClientId> clients;
  };

  /// A client that has not answered for this long is stopped or stuck, and is not waited for.
  static constexpr std::chrono::seconds kPatience{3};

  ClientId Add(Identity identity, std::shared_ptr<const Fd> socket);
  void Remove(ClientId client);

  std::optional<ClientId> FindToken(const std::string& token) const;
  /// Both throw Failure if there is no such client.
  ClientId Authenticate(const std::string& token) const;
  const Member& Get(ClientId client) const;
  const std::map<ClientId, Member>& members() const { return members_; }

  /// Asks `clients` to release what they cache in `trim`, if any, and to report.
  Question Ask(const std::vector<ClientId>& clients, const std::vector<BankId>& trim);
  /// Tells every client, now or when it next reads, and asks it as above.
  void AnnounceReload(const std::vector<BankId>& trim);
  /// Whether an answer is still expected.
  bool Awaits(const Question& question) const;
  void Record(ClientId client, const v1::Report& report, BankId bank_count);
  /// The client is making progress, though it has not answered yet.
  void HeardFrom(ClientId client);

 private:
  std::map<ClientId, Member> members_;
  std::unordered_map<std::string, ClientId> tokens_;
  ClientId last_client_ = 0;
  uint64_t last_sequence_ = 0;
};

}  // namespace mtier::daemon
