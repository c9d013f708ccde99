// Puts a refused lease into words: why each bank tried said no, and what would help.
#pragma once

#include <string>

#include "daemon/ledger/ledger.h"

namespace mtier::daemon {

class Refusal {
 public:
  /// A bank that the ledger found short, as it stood then.
  struct Shortage {
    BankId id = 0;
    std::string name;
    uint64_t least = 0;          // in this bank, which may be more than was asked
    uint64_t most_capacity = 0;  // that a resize could give it
    Ledger::Account account;
    Ledger::Usage usage;
    std::string client;   // the asker
    std::string user;     // the asker's
    std::string largest;  // the bank's largest client, and what it holds; may be empty
  };

  explicit Refusal(uint64_t least) : least_(least) {}

  /// One for each bank, in the order tried.
  void Add(const Shortage& shortage);
  void Add(const std::string& bank, const std::string& reason);
  void AddOffline(const std::string& bank, const std::string& reason, bool at_agent);

  std::string Text() const;

 private:
  std::string Full(const Shortage& shortage);
  std::string OverQuota(const Shortage& shortage, bool of_user);

  uint64_t least_;
  size_t banks_ = 0;
  size_t offline_ = 0;
  bool agent_offline_ = false;
  std::string last_bank_;
  std::string reasons_;
  std::string remedy_;  // for the first bank that has one
  bool shares_in_the_way_ = false;
};

}  // namespace mtier::daemon
