// Who holds how much of which bank. Plain logic: no system call, no clock and no lock, so a test
// can drive it through any history. Its owner serialises access.
//
// A segment is leased, then ended, then freed, and counts against its bank until it is freed.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

namespace mtier::daemon {

using BankId = uint32_t;
using ClientId = uint64_t;
using LeaseId = uint64_t;
using SegmentId = uint64_t;

class Ledger {
 public:
  struct Account {
    uint64_t capacity = 0;
    uint64_t granularity = 1;  // every segment's size is a multiple
    uint64_t leased = 0;       // includes the next two
    uint64_t ending = 0;       // ended, and expected to be free soon
    uint64_t lingering = 0;    // ended, but some process still maps it
    uint64_t peak = 0;

    uint64_t available() const { return leased < capacity ? capacity - leased : 0; }
  };

  enum class State { kLeased, kEnding, kLingering };

  struct Entry {
    BankId bank = 0;
    uint64_t size = 0;
    State state = State::kLeased;
  };

  BankId AddBank(uint64_t capacity, uint64_t granularity);

  /// The size to grant for pieces of `least` bytes (not 0), or 0 if not even one fits. It may
  /// pass `preferred` to waste less on rounding, unless that is under `least`.
  uint64_t SizeGrant(BankId bank, uint64_t least, uint64_t preferred) const;

  /// `size` comes from SizeGrant, and the client has no lease of this id.
  SegmentId Lease(ClientId client, LeaseId lease, BankId bank, uint64_t size);
  std::optional<SegmentId> Find(ClientId client, LeaseId lease) const;
  std::vector<LeaseId> LeasesOf(ClientId client) const;
  size_t LeaseCount(ClientId client) const;

  /// The segment that has ended, if there was such a lease.
  std::optional<SegmentId> End(ClientId client, LeaseId lease);
  /// An ending segment is no longer worth waiting for.
  void Linger(SegmentId segment);
  /// The memory of an ended segment is free.
  void Free(SegmentId segment);

  const Account& account(BankId bank) const { return accounts_.at(bank); }
  const Entry& entry(SegmentId segment) const { return entries_.at(segment); }
  /// The bytes that each client leases in `bank`; no entry is 0.
  const std::map<ClientId, uint64_t>& holders(BankId bank) const { return holders_.at(bank); }

  /// Recounts everything, for tests.
  bool Consistent() const;

 private:
  std::vector<Account> accounts_;
  std::vector<std::map<ClientId, uint64_t>> holders_;
  std::unordered_map<ClientId, std::map<LeaseId, SegmentId>> leases_;
  std::unordered_map<SegmentId, Entry> entries_;
  SegmentId last_segment_ = 0;
};

}  // namespace mtier::daemon
