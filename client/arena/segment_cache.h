// The arena's figures and limits, and the giving back of segments that hold nothing.
#pragma once

#include "client/arena/bank_table.h"

namespace mtier::client {

class SegmentCache {
 public:
  /// A bank as in BlockRequest, or with no value all of them.
  using Scope = std::optional<std::string_view>;

  /// Between looks at the transfers that keep a segment from being given up.
  static constexpr std::chrono::milliseconds kReleasePause{5};

  /// `release_later` asks for a call of ReleaseSurplus in a while, and does not wait for it.
  SegmentCache(std::mutex& mutex, BankTable& banks, BlockTable& blocks, Supplier& supplier,
               std::function<void()> release_later)
      : mutex_(mutex),
        banks_(banks),
        blocks_(blocks),
        supplier_(supplier),
        release_later_(std::move(release_later)) {}

  mtier_usage Usage(Scope scope);
  void ResetPeak(Scope scope);
  /// Returns the limit before. A cache limit applies to what is cached already, too.
  uint64_t SetLimit(Scope scope, mtier_limit limit, uint64_t bytes);

  /// Gives up the empty segments of these banks, and those that become empty in a moment.
  void Trim(const std::vector<uint32_t>& bank_ids);
  /// As Trim, without waiting. Call the result every kReleasePause, until it says that the trim is
  /// over. With no banks it does nothing.
  std::function<bool()> BeginTrim(const std::vector<uint32_t>& bank_ids);
  void Clear(Scope scope);
  /// Gives up the segments of freed dedicated blocks, and cached ones over a limit. For those that
  /// transfers still touch, it asks to be called again.
  void ReleaseSurplus();
  void ReleaseLater() const { release_later_(); }

 private:
  Pool* PoolFor(ArenaLock& lock, Scope scope);
  std::vector<TransferPtr> TrimNow(const std::vector<uint32_t>& bank_ids);

  std::mutex& mutex_;
  BankTable& banks_;
  BlockTable& blocks_;
  Supplier& supplier_;
  const std::function<void()> release_later_;
  // Held until the segments are gone, so that no trim ends while another still has some of them.
  std::mutex releasing_;
};

}  // namespace mtier::client
