// The shares at this node's agents, as the node sees them: only those in far banks that it has a
// dpu bank for, and under that bank's number and name. Users are known by uid alone, since an
// agent's machine may have other names for them.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "daemon/banks/dpu/dpu_bank.h"
#include "daemon/ledger/shares.h"
#include "daemon/policy/access.h"
#include "daemon/service/catalog.h"

namespace mtier::daemon {

/// Thread-safe. It checks nobody's rights.
class FarShares {
 public:
  explicit FarShares(const Catalog& catalog) : catalog_(catalog) {}

  /// Looks afresh at the agents of `banks`, all at once and within a short bound.
  void Refresh(const std::vector<BankId>& banks) const;
  void Refresh() const { Refresh(catalog_.dpu_banks()); }

  struct Found {
    v1::Share share;  // its name lacks the user's
    Sighting seen;    // of its bank
    bool damaged = false;
  };
  struct Search {
    std::vector<Found> found;
    /// A bank that could not be searched, and why; if there is one, one that may yet come back.
    std::optional<Offline> offline;
  };
  /// One for each agent that has the name, the latest first. Of two banks that would do, `who` gets
  /// one it may use.
  Search Find(const ShareKey& key, const Credentials& who, const Wait& wait) const;
  /// At least the shares that `who` may see, each once.
  Search List(const Credentials& who, const Wait& wait) const;

  /// The bank in which this share was last seen, if that is now offline.
  std::optional<BankId> OfflineBankOf(const ShareKey& key) const;

  /// Throws as DpuBank::Call does.
  void Remove(const Found& found, const Wait& wait) const;

  /// Rewrites what the agent of `bank`, as `seen`, said of a share. False, with the share still in
  /// the agent's terms, if it is in a far bank that `bank` does not reach.
  bool Localise(v1::Share& share, BankId bank, const Sighting& seen) const;

 private:
  using Views = std::vector<std::pair<BankId, Sighting>>;

  Search Ask(const v1::AgentRequest& request, const Credentials& who, const Wait& wait) const;
  /// Of the views of one agent, the best for a share in `far_bank`, or null.
  const Views::value_type* Choose(const Views& views, uint32_t far_bank,
                                  const Credentials& who) const;

  void Forget(const ShareKey& key) const;

  const Catalog& catalog_;
  mutable std::mutex mutex_;
  mutable std::map<ShareKey, BankId> last_seen_in_;
};

}  // namespace mtier::daemon
