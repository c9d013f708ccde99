// The shares of a bank whose agent keeps their names, so that other nodes see them too. Users are
// known there by uid alone, since an agent's machine may have other names for them.
#pragma once

#include "daemon/banks/bank.h"
#include "daemon/ledger/shares.h"

namespace mtier::daemon {

struct FoundShare {
  v1::Share share;       // its name lacks the user's
  bool damaged = false;  // only its name, user and bank are then known

  // Of a share on this node:
  std::string damage;
  Gids former_groups;

  // Of a share at an agent:
  std::string agent_id;
  size_t overflow_steps = 0;  // from the bank that was asked for, to the one that has it
  bool unusable = false;      // no client can reach the agent through this bank
};

/// A client's hold on a share at an agent.
class RemoteShareSegment : public Segment {
 public:
  /// Has the agent hold the share, or say again which version it holds. `name` is as the caller
  /// wrote it. Throws Offline, or Failure with what the agent refused.
  virtual v1::AttachResponse Attach(const CallContext& call, const ShareKey& key,
                                    const std::string& name) = 0;
};

/// Thread-safe. It checks nobody's rights. List and Unpublish throw as Attach does.
class RemoteShareStore {
 public:
  virtual ~RemoteShareStore() = default;

  /// As last seen. It is the same at each of an agent's addresses, and changes at its restart.
  virtual std::string agent_id() const = 0;
  /// The share `name` of `user`, or if that is null, all that `user` may see.
  virtual std::vector<FoundShare> List(const CallContext& call, UserId user,
                                       const std::string* name) const = 0;
  /// One that the agent has not been asked for yet.
  virtual std::unique_ptr<RemoteShareSegment> NewHold(const Identity& client) const = 0;
  virtual void Unpublish(const CallContext& call, const ShareKey& key) const = 0;
};

}  // namespace mtier::daemon
