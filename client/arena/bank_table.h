// The arena's knowledge of banks: what a name means, and which pool holds a bank's segments.
#pragma once

#include <set>

#include "client/arena/block_table.h"
#include "mtier/mtier.h"

namespace mtier::client {

/// A bank's pool, and then those of the banks that it overflows to.
using Chain = std::vector<Pool*>;

class BankTable {
 public:
  BankTable(std::mutex& mutex, Supplier& supplier) : mutex_(mutex), supplier_(supplier) {}

  // These take the arena's lock.

  /// Asks the daemon, unless the answer is known for this epoch.
  Chain FetchChain(std::string_view text, int device, uint64_t epoch);
  /// These are the banks of a new run of the daemon, which starts `epoch`.
  void Renumber(const std::vector<Supplier::Bank>& banks, uint64_t epoch);
  /// The daemon is asked anew what each name means.
  void ForgetRoutes();
  /// Stops cutting blocks from segments that have gone, with the daemon or an agent.
  void AbandonLost();
  /// By bank number: what is active, and what has moved since the last call.
  std::map<uint32_t, mtier_holding> TakeActivity();
  /// The numbers of these banks, and their active bytes together.
  std::pair<std::vector<uint32_t>, uint64_t> NumbersAndActiveBytes(
      const std::set<std::string>& names);

  // These need it held.

  const Chain* KnownChain(std::string_view text, int device) const;
  Pool& PoolOf(const Supplier::Bank& bank);
  std::deque<Pool>& pools() { return pools_; }
  Account& total() { return total_; }
  uint64_t renumbered_in() const { return renumbered_in_; }

 private:
  struct Route {
    std::string text;
    int device = kHost;
    Chain chain;
  };

  std::mutex& mutex_;
  Supplier& supplier_;
  Account total_{PinnedBudget()};
  std::deque<Pool> pools_;
  std::vector<Route> routes_;
  uint64_t routes_epoch_ = 0;
  uint64_t renumbered_in_ = 0;
};

}  // namespace mtier::client
