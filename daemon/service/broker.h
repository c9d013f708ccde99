// Grants and ends leases: the ledger, the roster and the banks behind one lock. Making and freeing
// segments is slow, and happens outside it.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/ledger/ledger.h"
#include "daemon/service/catalog.h"
#include "daemon/service/reaper.h"
#include "daemon/service/roster.h"
#include "mtier/v1/service.pb.h"

namespace mtier::daemon {

/// Thread-safe. Refusals are thrown as Failure.
class Broker {
 public:
  /// Whether the caller has stopped waiting for the reply.
  using Cancelled = std::function<bool()>;

  static constexpr size_t kMaxLeasesInProgress = 1024;

  explicit Broker(const Catalog& catalog);

  struct Admission {
    ClientId client = 0;
    std::string token;
  };
  Admission Connect(Identity identity, std::shared_ptr<const Fd> socket);
  /// Ends all the client's leases.
  void Disconnect(ClientId client);
  void Report(ClientId client, const v1::Report& report);
  ClientId Authenticate(const std::string& token) const;

  v1::LeaseResponse Lease(ClientId client, const v1::LeaseRequest& request,
                          const Cancelled& cancelled);
  void Release(ClientId client, LeaseId lease);

  v1::Bank Describe(BankId bank) const;
  v1::ListClientsResponse ListClients();
  size_t ClientCount() const;

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Call;

  SegmentId Grant(Lock& lock, const Call& call);
  SegmentId GrantFrom(Lock& lock, const Call& call, BankId bank);
  SegmentId Make(Lock& lock, const Call& call, BankId bank, uint64_t size);
  void Reclaim(Lock& lock, const Call& call, const std::vector<BankId>& banks,
               const std::function<bool()>& enough);
  void Pause(Lock& lock, const Call& call);
  std::string Shortage(BankId bank, uint64_t least) const;
  void End(ClientId client, LeaseId lease);

  const Catalog& catalog_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Ledger ledger_;
  Roster roster_;
  /// Of leased segments; one that is still being made has no entry.
  std::unordered_map<SegmentId, std::shared_ptr<Segment>> segments_;
  /// The leases that a call is working on.
  std::set<std::pair<ClientId, LeaseId>> in_progress_;
  Reaper reaper_;
};

}  // namespace mtier::daemon
