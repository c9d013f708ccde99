// A bank of an agent. This daemon counts its own clients' leases there and gives them tickets; the
// agent has the memory and the shares, and the last word on whether there is room.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "daemon/banks/bank.h"
#include "daemon/banks/dpu/far_segment.h"

namespace mtier::daemon {

/// A dpu bank's agent is out of reach: kNotYet within its grace period, and otherwise kUnavailable.
/// Or a gpu bank is not open yet: kUnavailable. The message is only the reason.
class Offline : public Failure {
 public:
  using Failure::Failure;
};

/// The far bank is the one that `remote_bank` names, together with those that it overflows to.
class DpuBank final : public Bank {
 public:
  explicit DpuBank(const Table& settings);

  /// A capacity of 0 means that it follows the far bank's.
  const BankFacts& facts() const override { return facts_; }
  /// Does not wait for the agent.
  void Start() override { link_->Start(); }
  bool ReachableFrom(const std::string&) const override { return true; }
  std::unique_ptr<Segment> Create(uint64_t size, const Lessee& lessee) override;
  uint64_t Measure(const Setting& size) const override;
  void Resize(uint64_t capacity) override { fixed_capacity_ = capacity; }
  void Reconfigure(const Table& settings, uint64_t capacity) override;
  /// As last seen: it does not wait for the agent.
  void Describe(v1::Bank& bank) const override;

  AgentPeer& link() const { return *link_; }
  Sighting Look() const { return link_->watch().Look(remote_bank_); }
  /// Looks afresh, dialling at once if need be. Throws Offline.
  Sighting Reach(const Wait& wait) const;
  void RequireReady(const Sighting& seen) const {
    if (!seen.ready()) throw WhyOffline(seen);
  }
  Offline WhyOffline(const Sighting& seen) const;
  /// Why the agent, which is ready, can serve no client of this bank; or "".
  std::string Mismatch(const Sighting& seen) const;

  /// As last seen.
  struct Extent {
    uint64_t far_capacity = 0;
    uint64_t capacity = 0;  // for this node's leases and the shares together
    uint64_t shared = 0;    // by any node
  };
  Extent extent() const { return ExtentOf(Look()); }

  /// Throws Offline, or Failure with what the agent refused.
  v1::AgentReply Call(const Sighting& seen, const v1::AgentRequest& request,
                      const Wait& wait) const;
  /// One that the agent has not been asked for yet.
  std::unique_ptr<FarSegment> NewSegment(const Sighting& seen, const Lessee& lessee) const;
  /// The agent chooses the size, as for a LeaseRequest. Throws as Call does, and Offline also
  /// for an agent that is too busy.
  std::unique_ptr<FarSegment> Lease(uint64_t least, uint64_t preferred, const Lessee& lessee,
                                    const Wait& wait) const;

 private:
  Extent ExtentOf(const Sighting& seen) const;
  /// Why auto means TCP, or "".
  std::string WhyNotUcx(const Sighting& seen) const;
  v1::Transport TransportTo(const Sighting& seen) const;

  BankFacts facts_;
  mutable std::mutex mutex_;
  Setting size_;
  const std::string remote_bank_;
  const v1::Transport transport_;  // unspecified for auto
  std::shared_ptr<AgentPeer> link_;
  /// 0 while the size is a part of the far bank's.
  std::atomic<uint64_t> fixed_capacity_ = 0;
};

/// Checks the settings and reads the token, without touching the network. Throws Failure.
std::unique_ptr<Bank> OpenDpuBank(const Table& settings);

}  // namespace mtier::daemon
