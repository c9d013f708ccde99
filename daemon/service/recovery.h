// Takes up what earlier runs of the daemon left: the shares that banks and systemd have stored, and
// the leases and holds that clients declare.
#pragma once

#include "daemon/service/state.h"
#include "daemon/systemd/descriptor_store.h"

namespace mtier::daemon {

/// Stored records count nanoseconds, and versions microseconds.
inline constexpr uint64_t kSerialsPerVersion = 1000;

/// Thread-safe. Refusals are thrown as Failure.
class Recovery {
 public:
  /// For a transient share's publisher to come back after a restart.
  static constexpr std::chrono::seconds kPublisherWait{60};

  Recovery(ServiceState& state, DescriptorStore& store) : state_(state), store_(store) {}

  /// Once the banks have started, and before any client.
  void RecoverShares();
  /// For a reload: starts the banks that are new in `next`, and adopts it with their shares. If it
  /// throws, nothing has changed.
  void AdoptWithNewBanks(const Catalog& next);
  /// Brings what is stored of each share up to date with its bank's allow_groups.
  void RecordGroups() EXCLUDES(state_.mutex);

  /// Clients may hold segments of an earlier run, so no lease is granted for a moment.
  void ExpectDeclarations();
  void Declare(const Identity& client, const v1::DeclareRequest& request);
  void StopAwaitingPublishers();
  /// Whether the next run should expect declarations.
  bool HasHolders() const;

 private:
  /// Adopts `catalog`, and names the shares found in it. With `refuse_taken_names` it throws, and
  /// does neither, if one of them would be out of reach.
  void Restore(const Catalog& catalog, std::vector<RecoveredShare> found, bool refuse_taken_names);
  /// Takes `segment` if it is counted.
  void Count(const Identity& client, const v1::Declaration& declared, BankId bank,
             std::shared_ptr<Segment>& segment) REQUIRES(state_.mutex);

  ServiceState& state_;
  DescriptorStore& store_;
  /// Keeps older groups from being written after newer ones.
  Mutex recording_groups_;
};

}  // namespace mtier::daemon
