// What the parts of the service share: the ledger, the shares and the clients behind one lock, and
// the steps that several parts take on them. Making, sealing and freeing segments is slow, as are
// logging, asking an agent and looking up users. All of that happens outside the lock.
//
// Locks are taken in this order: a lease id, a name, `reconfiguring`, `mutex`.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "daemon/call/monitor.h"
#include "daemon/ledger/shares.h"
#include "daemon/service/client_table.h"
#include "daemon/service/handle_exporter.h"
#include "daemon/service/reaper.h"

namespace mtier::daemon {

inline constexpr size_t kMaxLeasesInProgress = 1024;

/// Of one bank, since the daemon started.
struct BankCounters {
  uint64_t grants = 0;
  uint64_t refusals = 0;   // of requests that named it
  uint64_t overflows = 0;  // likewise
  uint64_t reclaims = 0;
  uint64_t written_bytes = 0;
  uint64_t read_bytes = 0;
};

struct RecoveredShare : StoredShare {
  BankId bank = 0;
};

/// `action` is such as "lease". Throws Failure for an observer.
void RequireParticipant(const Identity& client, std::string_view action);

class ServiceState {
  struct TrimRound {
    Deadline began;
    std::vector<ClientId> holders;
    ClientTable::PendingReports pending;
  };

  /// The latest, for each set of banks.
  std::map<std::vector<BankId>, TrimRound> trim_rounds_ GUARDED_BY(mutex);
  // Early, since the banks must outlive every segment.
  mutable Mutex catalog_mutex_;
  std::shared_ptr<const Catalog> catalog_ GUARDED_BY(catalog_mutex_);

 public:
  using LeaseKey = std::pair<ClientId, LeaseId>;

  explicit ServiceState(Catalog first);
  ~ServiceState();

  /// The present one. It has every bank that the ledger had before this call.
  std::shared_ptr<const Catalog> catalog() const;
  /// `next` has the present banks at their numbers. The ledger gets an account for each new one.
  void Adopt(Catalog next) REQUIRES(mutex);
  /// Sets the ledger's limits. For a remote bank, its agent's figures take the place of `capacity`.
  void SetCapacity(BankId bank, uint64_t capacity) REQUIRES(mutex);

  /// Its segment is null if the client has no such lease.
  BankSegment FindLease(ClientId client, LeaseId lease) const EXCLUDES(mutex);
  BankSegment Locate(SegmentId id) const REQUIRES(mutex);
  /// Whether the id names a hold on a share, local or remote. Throws if the client has gone.
  bool IsHold(ClientId client, LeaseId lease) REQUIRES(mutex);
  /// Its leases, and its holds on this node's shares.
  size_t CountHeld(ClientId client) const REQUIRES(mutex);
  /// Throws Failure if the client may have no more of them, or has gone.
  void RequireRoomToHold(ClientId client) REQUIRES(mutex);
  /// Ends a lease or a hold, if there is one.
  void Release(ClientId client, LeaseId lease) REQUIRES(mutex);
  /// Has the reaper free segments that have ended in the ledger.
  void Reap(const std::vector<SegmentId>& ended) REQUIRES(mutex);

  /// The clients with a lease in any of `banks`.
  std::vector<ClientId> Holders(const std::vector<BankId>& banks) const REQUIRES(mutex);
  /// Asks `holders`, a sorted list, for what they cache in `banks`. Waits until that is `enough`,
  /// or all have answered and what they released is free.
  void Reclaim(const CallContext& call, Deadline deadline, const std::vector<ClientId>& holders,
               const std::vector<BankId>& banks, const Monitor::Condition& enough) REQUIRES(mutex);

  KeyedMutex<LeaseKey> lease_locks{kMaxLeasesInProgress};
  /// Held while a name is published or removed.
  KeyedMutex<ShareKey> name_locks;
  /// Held while the catalog, or the size of a bank, changes.
  Mutex reconfiguring;

  mutable Monitor mutex;
  Ledger ledger GUARDED_BY(mutex);
  Shares shares GUARDED_BY(mutex){ledger, {}};
  ClientTable clients GUARDED_BY(mutex);
  /// Of leased and shared segments. One that is still being made has no entry.
  std::unordered_map<SegmentId, std::shared_ptr<Segment>> segments GUARDED_BY(mutex);
  /// The leases that are being stored, and that their clients have not released meanwhile.
  std::set<LeaseKey> storing GUARDED_BY(mutex);
  /// The segments that overflowed to a temporary daemon's disk bank. Nobody asked for those to be
  /// on disk, so as shares they are not stored.
  std::set<SegmentId> temporary GUARDED_BY(mutex);
  /// The files of shares that cannot be used, by file name. They count against nothing.
  std::multimap<std::string, RecoveredShare> damaged GUARDED_BY(mutex);
  /// The greatest version of a share that has been seen.
  uint64_t last_version GUARDED_BY(mutex) = 0;
  std::vector<BankCounters> counters GUARDED_BY(mutex);
  /// After a restart, no lease is granted before this.
  Deadline declarations_due GUARDED_BY(mutex);
  SegmentReaper reaper;
};

/// A call's sole right to one of its client's lease ids.
class LeaseIdLock {
 public:
  LeaseIdLock(ServiceState& state, const CallContext& call, LeaseId lease)
      : state_(state), client_(call.client.id), lock_(state.lease_locks, {client_, lease}, call) {}
  /// A client that died during the call may have been made known to an agent since. This has the
  /// banks forget it again.
  ~LeaseIdLock();

 private:
  ServiceState& state_;
  const ClientId client_;
  const KeyedMutex<ServiceState::LeaseKey>::Lock lock_;
};

}  // namespace mtier::daemon
