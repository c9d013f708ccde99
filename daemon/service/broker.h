// Grants and ends leases and shares: the ledger, the shares, the roster and the banks behind one
// lock. Making, sealing and freeing segments is slow, as is looking up users, and happens outside
// it. Each broker_*.cc has one part of its work.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/ledger/ledger.h"
#include "daemon/ledger/shares.h"
#include "daemon/policy/access.h"
#include "daemon/policy/refusal.h"
#include "daemon/service/catalog.h"
#include "daemon/service/reaper.h"
#include "daemon/service/roster.h"
#include "daemon/systemd/descriptor_store.h"
#include "mtier/v1/service.pb.h"

namespace mtier::daemon {

/// Thread-safe. Refusals are thrown as Failure.
class Broker {
 public:
  /// Whether the caller has stopped waiting for the reply.
  using Cancelled = std::function<bool()>;

  static constexpr size_t kMaxLeasesInProgress = 1024;

  /// For a transient share's publisher to come back after a restart.
  static constexpr std::chrono::seconds kPublisherWait{60};

  Broker(Catalog& catalog, DescriptorStore& store);
  /// Takes up the shares that the banks and systemd have stored: once the banks have started, and
  /// before any client.
  void Recover();
  /// Clients may hold segments of an earlier run, so no lease is granted for a moment.
  void ExpectDeclarations();
  void Declare(ClientId client, const v1::DeclareRequest& request);
  void StopAwaitingPublishers();
  /// Whether the next run should expect declarations.
  bool HasHolders() const;

  /// Throws, and changes nothing, if any of it cannot be applied.
  void Reload(const Config& config);
  /// Puts `opened` in the place of an offline gpu bank. Returns false if `basis`, whose settings it
  /// was opened with, is no longer the catalog's revision. Throws if it must stay offline.
  bool BringOnline(const Catalog::Revision& basis, BankId id, const std::shared_ptr<Bank>& opened);

  struct Admission {
    ClientId client = 0;
    std::string token;
  };
  Admission Connect(Identity identity, std::shared_ptr<const Fd> socket);
  /// Ends all the client's leases and holds.
  void Disconnect(ClientId client);
  void Report(ClientId client, const v1::Report& report);
  ClientId Authenticate(const std::string& token) const;

  v1::LeaseResponse Lease(ClientId client, const v1::LeaseRequest& request,
                          const Cancelled& cancelled);
  struct Leased {
    BankId bank = 0;
    std::shared_ptr<Segment> segment;  // null if there is no such lease
  };
  Leased Inspect(ClientId client, LeaseId lease) const;
  Identity IdentityOf(ClientId client) const;
  /// Ends a lease or a hold.
  void Release(ClientId client, LeaseId lease);

  v1::Share Publish(ClientId client, const v1::PublishRequest& request, const Cancelled& cancelled);
  /// The manifest is apart, so that the caller can bound the copies made of it.
  struct Attachment {
    v1::AttachResponse response;
    std::shared_ptr<const std::string> manifest;
  };
  /// `make_room` is told the manifest's size before anything is sent, and may wait or throw.
  Attachment Attach(ClientId client, const v1::AttachRequest& request, const Cancelled& cancelled,
                    const std::function<void(size_t)>& make_room);
  void Unpublish(ClientId client, const std::string& name);
  v1::ListSharesResponse ListShares(ClientId client, const v1::ListSharesRequest& request) const;
  size_t ShareCount() const;
  /// Has every later share get a greater version than `seen`. Returns the greatest so far.
  uint64_t AdvanceVersion(uint64_t seen);

  /// Returns the bytes freed.
  uint64_t Trim(ClientId client, const std::string& bank, const Cancelled& cancelled);
  v1::Bank Resize(ClientId client, const v1::ResizeRequest& request, const Cancelled& cancelled);

  /// With the token of a client, passes over the banks that it may not use.
  v1::FindBankResponse FindBank(const std::string& token, const v1::FindBankRequest& request) const;
  v1::Bank Describe(BankId bank) const;
  /// With the arguments of those commands that `caller` may see.
  v1::ListClientsResponse ListClients(std::optional<ClientId> caller);
  size_t ClientCount() const;

  /// Of one bank, since the daemon started. The last two are as of now.
  struct Tally {
    uint64_t grants = 0;
    uint64_t refusals = 0;   // of requests that named it
    uint64_t overflows = 0;  // likewise
    uint64_t reclaims = 0;
    Traffic moved;
    uint64_t leases = 0;
    std::map<UserId, uint64_t> user_bytes;
  };
  Tally TallyOf(BankId bank) const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// How long a call may wait.
  struct Patience {
    const Cancelled& cancelled;
    Deadline deadline;
  };

  /// One call's sole right to work on a lease id, so that a retry waits for the call it repeats.
  /// Takes the lock again, if need be, when it goes.
  class Turn {
   public:
    Turn(Broker& broker, Lock& lock, ClientId client, LeaseId lease, const Patience& patience);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Broker& broker_;
    Lock& lock_;
    std::pair<ClientId, LeaseId> key_;
  };

  struct Stored {
    BankId bank = 0;
    StoredShare share;
    bool transient = false;
  };
  using Recovered = std::vector<Stored>;

  struct Call;
  /// What a name means now, and the damaged files that it meant. The last owner of one may have to
  /// free it, so these must outlast the lock.
  using Versions = std::vector<std::shared_ptr<Segment>>;

  // For caches to be given up and ended segments to be freed, over all the banks tried.
  static constexpr std::chrono::seconds kLeaseWait{20};
  // Running clients look for a new daemon every 100 ms.
  static constexpr std::chrono::milliseconds kDeclarationWait{250};

  /// These two take the lock themselves.
  void RequireFreeNames(const Recovered& found, const Catalog::Revision& next) const;
  Credentials CredentialsOf(ClientId client) const;
  /// Needs no lock. `first`, then the banks that it overflows to and `who` may use.
  std::vector<BankId> Chain(BankId first, const Credentials& who) const;

  // The rest are entered with the lock held. Those that are handed it may release it for a while.
  void RequireParticipant(ClientId client, std::string_view action) const;
  Lessee LesseeOf(ClientId client) const;
  void RequireLeaseRoom(ClientId client) const;
  std::vector<ClientId> Holders(const std::vector<BankId>& banks) const;
  void Reclaim(Lock& lock, const Patience& patience, const std::vector<ClientId>& clients,
               const std::vector<BankId>& banks, const std::function<bool()>& enough);
  void Pause(Lock& lock, const Patience& patience);
  void End(ClientId client, LeaseId lease);
  void Reap(const std::vector<SegmentId>& ended);

  SegmentId Grant(Lock& lock, const Call& call);
  std::optional<SegmentId> GrantFrom(Lock& lock, const Call& call, BankId bank);
  uint64_t FindRoom(Lock& lock, const Call& call, BankId bank, uint64_t preferred);
  SegmentId Make(Lock& lock, const Call& call, BankId bank, uint64_t size);
  Refusal::Shortage DescribeShortage(Lock& lock, const Call& call, BankId bank) const;

  void AwaitName(Lock& lock, const ShareKey& key, const Patience& patience);
  SegmentId Hold(ClientId client, const v1::AttachRequest& request, const ShareKey& key);
  /// Its name lacks the user's.
  v1::Share DescribeShare(SegmentId segment) const;

  /// A file of this share that cannot be used, or null.
  const Stored* FindDamaged(const ShareKey& key) const;
  Versions VersionsOf(const ShareKey& key) const;
  /// Turns a sealed lease into a shared segment, stored if it is to be. On failure it stays a
  /// lease.
  void Store(Lock& lock, const Shares::Terms& terms, ClientId client, LeaseId lease);
  /// The versions are pinned. Returns what went wrong, or "".
  std::string Unstore(Lock& lock, const ShareKey& key, const Versions& versions);

  /// Brings what is stored of a share up to date with its bank's allow_groups.
  void RecordGroups(SegmentId segment);
  [[noreturn]] void FailNoShare(const std::string& name) const;

  BankId AddRetired(BankConfig config, std::shared_ptr<Bank> bank);
  /// Serves the shares that the default disk bank held before banks were listed in its place.
  void AddUnlistedDefault();
  BankId BankFor(const DescriptorStore::Label& label);
  /// Of two shares with one name, it removes the older only if the later replaced it.
  void Restore(Recovered& found);
  void FollowAgent(BankId bank);
  /// Takes `segment` if it is counted.
  void Count(Tenant tenant, const v1::Declaration& declared, BankId bank,
             std::shared_ptr<Segment>& segment);
  void Adopt(Catalog::Revision next);
  void FollowCatalog();

  Catalog& catalog_;
  DescriptorStore& store_;
  /// Keeps a bank and its account at the same size. Taken before `mutex_`.
  std::mutex resizing_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Ledger ledger_;
  Shares shares_{ledger_, {}};
  Roster roster_;
  /// Of leased and shared segments; one that is still being made has no entry.
  std::unordered_map<SegmentId, std::shared_ptr<Segment>> segments_;
  /// The lease ids that have a Turn.
  std::set<std::pair<ClientId, LeaseId>> in_progress_;
  /// The leases that are being stored, and that their clients have not released meanwhile.
  std::set<std::pair<ClientId, LeaseId>> storing_;
  /// The segments that overflowed to a temporary daemon's disk bank. Nobody asked for those to be
  /// on disk, so as shares they are not stored.
  std::set<SegmentId> temporary_;
  /// By label. They count against nothing.
  std::multimap<std::string, Stored> damaged_;
  uint64_t last_version_ = 0;
  std::vector<Tally> tallies_;
  Deadline declared_by_;
  Reaper reaper_;
};

}  // namespace mtier::daemon
