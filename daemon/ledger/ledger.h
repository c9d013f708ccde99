// Who holds how much of which bank. Plain logic: no system call, no clock and no lock, so a test
// can drive it through any history. Its owner serialises access.
//
// A segment is leased, perhaps shared, then ended, then freed. It counts against its bank and its
// user until it is freed, and against its client only while it is leased.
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
using UserId = uint32_t;

/// Whose quotas a lease counts against.
struct Tenant {
  ClientId client = 0;
  UserId user = 0;
};

class Ledger {
 public:
  static constexpr uint64_t kNoQuota = UINT64_MAX;

  /// Each a multiple of the bank's granularity.
  struct Limits {
    uint64_t capacity = 0;
    uint64_t client_quota = kNoQuota;
    uint64_t user_quota = kNoQuota;
  };

  /// What counts against one tenant's quotas in one bank.
  struct Usage {
    uint64_t client = 0;       // its leases
    uint64_t user = 0;         // its segments, until they are freed
    uint64_t user_shared = 0;  // part of that
  };

  /// What is left under each limit.
  struct Room {
    uint64_t bank = 0;
    uint64_t client = 0;
    uint64_t user = 0;
  };

  struct Account : Limits {
    uint64_t granularity = 1;  // every segment's size is a multiple
    uint64_t leased = 0;       // includes the next three
    uint64_t shared = 0;
    uint64_t ending = 0;     // ended, and expected to be free soon
    uint64_t lingering = 0;  // ended, but some process still maps it
    uint64_t peak = 0;
    uint64_t leases = 0;  // how many

    uint64_t available() const { return leased < capacity ? capacity - leased : 0; }
    bool overfull() const { return leased > capacity; }
    /// The most that one client could ever lease.
    uint64_t ceiling() const;
    Room RoomFor(const Usage& usage) const;
  };

  enum class State { kLeased, kShared, kEnding, kLingering };

  struct Entry {
    BankId bank = 0;
    UserId user = 0;
    uint64_t size = 0;
    State state = State::kLeased;
  };

  BankId AddBank(const Limits& limits, uint64_t granularity);
  /// Takes nothing away: whoever is left over a limit is granted nothing.
  void SetLimits(BankId bank, const Limits& limits);
  /// For a bank that was added before that was known.
  void SetGranularity(BankId bank, uint64_t bytes) { accounts_.at(bank).granularity = bytes; }

  /// The size to grant for pieces of `least` bytes (not 0), or 0 if not even one fits. It may
  /// pass `preferred` to waste less on rounding, unless that is under `least`.
  uint64_t SizeGrant(Tenant tenant, BankId bank, uint64_t least, uint64_t preferred) const;
  Usage UsageOf(Tenant tenant, BankId bank) const;

  /// What counts against each user's quota; no entry is 0.
  std::map<UserId, uint64_t> BytesByUser(BankId bank) const;

  /// `size` comes from SizeGrant, or from the client after a restart. The client has no lease of
  /// this id.
  SegmentId Lease(Tenant tenant, LeaseId lease, BankId bank, uint64_t size);
  std::optional<SegmentId> Find(ClientId client, LeaseId lease) const;
  std::vector<LeaseId> LeasesOf(ClientId client) const;
  size_t LeaseCount(ClientId client) const;

  /// The lease, which exists, is gone, and its segment lasts until EndShare.
  SegmentId Share(ClientId client, LeaseId lease);
  /// Undoes Share. The client has no lease of this id.
  void Unshare(SegmentId segment, ClientId client, LeaseId lease);
  /// Counts a share that an earlier daemon left, over any limit.
  SegmentId Restore(UserId user, BankId bank, uint64_t size);
  void EndShare(SegmentId segment);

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
  struct UserBytes {
    uint64_t all = 0;
    uint64_t shared = 0;
    bool operator==(const UserBytes&) const = default;
  };

  Entry& TakeFromClient(ClientId client, LeaseId lease);

  std::vector<Account> accounts_;
  std::vector<std::map<UserId, UserBytes>> users_;
  std::vector<std::map<ClientId, uint64_t>> holders_;
  std::unordered_map<ClientId, std::map<LeaseId, SegmentId>> leases_;
  std::unordered_map<SegmentId, Entry> entries_;
  SegmentId last_segment_ = 0;
};

}  // namespace mtier::daemon
