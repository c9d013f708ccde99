// The one directory of shares. A name is looked for in this node's banks first, and then at each
// agent. A share only ever moves in that direction, so a search cannot miss one that moves
// meanwhile. Each change is stored, by a disk bank or by systemd, before any caller can see it.
#pragma once

#include "daemon/service/recovery.h"
#include "daemon/service/remote_share_finder.h"

namespace mtier::daemon {

/// Thread-safe. Refusals are thrown as Failure.
class ShareDirectory {
 public:
  ShareDirectory(ServiceState& state, DescriptorStore& store, Recovery& recovery)
      : state_(state), store_(store), recovery_(recovery) {}

  v1::Share Publish(const CallContext& call, const v1::PublishRequest& request);
  /// `make_room` is told the manifest's size before that is copied, and may wait or throw. If it is
  /// called again, the last size is the one that holds.
  v1::AttachResponse Attach(const CallContext& call, const v1::AttachRequest& request,
                            const std::function<void(size_t)>& make_room);
  void Unpublish(const CallContext& call, const std::string& name);
  v1::ListSharesResponse List(const CallContext& call, const v1::ListSharesRequest& request);
  size_t CountLocal() const;

 private:
  /// What a name means on this node, and the damaged files that it meant.
  using Versions = std::vector<std::shared_ptr<Segment>>;
  struct Hold {
    ShareKey key;
    BankSegment held;
    /// Null for a share on this node. Of one at an agent, only the agent knows the rest.
    std::shared_ptr<RemoteShareSegment> remote;
    v1::Share share;
    std::shared_ptr<const std::string> manifest;
  };

  v1::Share PublishLocally(const CallContext& call, const v1::PublishRequest& request,
                           Segment& segment) EXCLUDES(state_.mutex);
  v1::Share PublishRemotely(const CallContext& call, v1::PublishRequest request,
                            const BankSegment& leased) EXCLUDES(state_.mutex);
  /// Turns a sealed lease into a shared segment, stored if it is to be. On failure it stays a
  /// lease.
  SegmentId Store(const Catalog& catalog, const Shares::Terms& terms, ClientId client,
                  LeaseId lease) REQUIRES(state_.mutex);
  /// The versions are pinned. Returns what went wrong, or "".
  std::string Unstore(const ShareKey& key, Versions versions) REQUIRES(state_.mutex);
  /// False if this node has no share of that name.
  bool RemoveLocal(const ShareKey& key, const std::string& name) EXCLUDES(state_.mutex);
  void TakeHold(const CallContext& call, const v1::AttachRequest& request, const ShareKey& key)
      REQUIRES(state_.mutex);
  Hold DescribeHold(ClientId client, LeaseId lease) const REQUIRES(state_.mutex);

  std::optional<FoundShare> FindLocal(const ShareKey& key) const REQUIRES(state_.mutex);
  /// Throws if no agent has it. `name` is as the caller wrote it.
  FoundShare FindRemote(const CallContext& call, const ShareKey& key, const std::string& name)
      EXCLUDES(state_.mutex);
  Versions VersionsOf(const ShareKey& key) const REQUIRES(state_.mutex);
  v1::Share Describe(SegmentId segment) const REQUIRES(state_.mutex);
  /// Has every later share get a greater version than `seen`. Returns the greatest so far.
  uint64_t AdvanceVersion(uint64_t seen) REQUIRES(state_.mutex);
  void RememberForRetry(ClientId client, LeaseId lease, const v1::Share& share)
      REQUIRES(state_.mutex);

  ServiceState& state_;
  DescriptorStore& store_;
  Recovery& recovery_;
  RemoteShareFinder remote_;
};

}  // namespace mtier::daemon
