#pragma once

#include <atomic>

#include "daemon/banks/dpu/agent_peer.h"

namespace mtier::daemon {

/// A client's lease, or its hold on a share, at an agent. It exists from before the agent is asked,
/// so that whatever comes of the asking is released with it. Destroying it never waits.
class FarSegment final : public Segment {
 public:
  /// `terms` lacks the holder, the lease and its size.
  FarSegment(AgentPeer& link, std::string boot_id, const Lessee& lessee, v1::Ticket terms);
  ~FarSegment() override { Release(); }

  /// A request in the holder's name, with no body.
  v1::AgentRequest NewRequest() const;
  uint64_t id() const { return terms_.lease_id(); }
  uint64_t size() const { return size_; }
  /// Of the agent. The segment does not outlive a restart.
  const std::string& boot_id() const { return boot_id_; }
  AgentPeer& link() const { return link_; }

  /// The agent has granted it. Throws Failure unless `size` could be that of a segment of `least`.
  void Granted(uint64_t size, uint64_t least);
  /// The agent has nothing under this id: it refused, or has made a share of it.
  void Disown() { owned_ = false; }
  /// Queues the release, if that has not been done.
  void Release();

  Handle Export(v1::HandleType type) const override;
  bool InUse() const override { return false; }

 private:
  AgentPeer& link_;
  const std::string boot_id_;
  const v1::Holder holder_;
  v1::Ticket terms_;
  std::atomic<uint64_t> size_ = 0;  // until it is granted
  std::atomic<bool> owned_ = true;
};

}  // namespace mtier::daemon
