// Which segments are shares, under what names, and who holds them. Plain logic like the ledger,
// whose entries it keeps in step. Its owner serialises access.
//
// A version of a share is one segment. It ends when it has no reader and nothing else keeps it:
// its name does, but for a transient share only while the publisher is connected.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/sizes.h"
#include "daemon/ledger/ledger.h"

namespace mtier::daemon {

struct ShareKey {
  UserId user = 0;
  std::string name;

  auto operator<=>(const ShareKey&) const = default;
};

class Shares {
 public:
  /// Over all versions, named or not.
  struct Limits {
    size_t versions = 32768;
    uint64_t manifest_bytes = kGiB;
  };

  /// A version's owner, and the number that tells it from the owner's others across restarts.
  using VersionId = std::pair<UserId, uint64_t>;

  struct Terms {
    ShareKey key;
    std::shared_ptr<const std::string> manifest;
    bool is_public = false;
    bool transient = false;
    VersionId id;
    uint64_t version = 0;  // greater for a later one
    /// The allow_groups of the bank that it was in, if that has been renamed or removed.
    std::vector<uint32_t> former_groups;
  };

  struct Version {
    Terms terms;
    std::optional<ClientId> publisher;   // while it keeps a transient share
    bool awaits_publisher = false;       // since a restart, and that keeps it too
    std::map<ClientId, size_t> readers;  // the holds of each
  };

  /// The segments that a step has ended in the ledger.
  using Ended = std::vector<SegmentId>;

  Shares(Ledger& ledger, Limits limits) : ledger_(ledger), limits_(limits) {}

  /// Sets aside room under the limits, so that nothing can refuse a segment once it is sealed. The
  /// name has no other claim. Throws Failure. Commit or Abandon must follow.
  void Claim(const Terms& terms);
  void Abandon(const ShareKey& key);
  /// A segment that the ledger has as shared becomes the version that the claimed name means.
  Ended Commit(const ShareKey& key, SegmentId segment, ClientId client);
  /// Adds a share that an earlier daemon left, over any limit. Its name is free.
  SegmentId Restore(const Terms& terms, BankId bank, uint64_t size);
  /// Adds a version of which only its readers still know, counted against `reader`. Hold must
  /// follow.
  SegmentId RestoreNameless(VersionId id, UserId reader, BankId bank, uint64_t size);
  /// The client says that it published this transient share before a restart.
  void Readopt(ClientId client, VersionId id);
  /// No more publishers are expected to say so.
  Ended StopAwaiting();

  std::optional<SegmentId> Find(const ShareKey& key) const;
  std::optional<SegmentId> Find(VersionId id) const;
  /// The name exists.
  Ended Unpublish(const ShareKey& key);

  /// The client has no hold of this id.
  void Hold(ClientId client, LeaseId hold, SegmentId segment);
  std::optional<SegmentId> FindHold(ClientId client, LeaseId hold) const;
  size_t HoldCount(ClientId client) const;
  Ended Release(ClientId client, LeaseId hold);
  Ended Disconnect(ClientId client);

  const Version& version(SegmentId segment) const { return versions_.at(segment); }
  const std::map<ShareKey, SegmentId>& names() const { return names_; }

  /// Recounts everything, for tests.
  bool Consistent() const;

 private:
  bool Kept(SegmentId segment) const;
  void DropPublisher(SegmentId segment);
  void EndIfUnkept(SegmentId segment, Ended& ended);

  Ledger& ledger_;
  Limits limits_;
  std::map<SegmentId, Version> versions_;
  std::map<ShareKey, SegmentId> names_;
  std::map<VersionId, SegmentId> ids_;
  std::map<ShareKey, Terms> claims_;
  std::map<ClientId, std::map<LeaseId, SegmentId>> holds_;
  std::set<std::pair<ClientId, SegmentId>> publishers_;
  uint64_t manifest_bytes_ = 0;  // of versions and claims
};

}  // namespace mtier::daemon
