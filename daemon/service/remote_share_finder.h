// Searches the agents of this node's dpu banks for shares, and remembers where it saw each.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "common/mutex.h"
#include "daemon/banks/remote_shares.h"
#include "daemon/service/catalog.h"

namespace mtier::daemon {

/// Thread-safe. It checks nobody's rights.
class RemoteShareFinder {
 public:
  struct Result {
    /// Each share of each agent once, the latest first. Of two banks that reach one, the caller
    /// gets a bank that it may use.
    std::vector<FoundShare> found;
    /// Why a bank could not be searched. Of several, it is about one that may yet come back.
    std::optional<Offline> offline;
    /// The bank in which the share was last seen, if that could not be searched.
    std::optional<BankId> last_seen_in;
  };

  /// With no key, finds at least the shares that the caller may see.
  Result Find(const Catalog& catalog, const CallContext& call, const std::optional<ShareKey>& key);
  /// Gives what an agent said of a share the number and name of this node's bank.
  void Localise(v1::Share& share, const Catalog& catalog, BankId bank);
  void Forget(const ShareKey& key);

 private:
  Mutex mutex_;
  std::map<ShareKey, BankId> last_seen_in_ GUARDED_BY(mutex_);
};

}  // namespace mtier::daemon
