// Decides where a new block goes: in the cached room of its bank, in a new segment there, or in a
// bank that it overflows to.
#pragma once

#include "client/arena/bank_table.h"

namespace mtier::client {

struct BlockRequest {
  std::string_view bank;  // "" for the daemon's choice
  uint64_t size = 0;
  int device = kHost;
  /// Only to lease and keep room: in the bank itself, no more than is asked for, and under a block
  /// whose size is 0.
  bool reserve = false;
  /// Only from a bank whose blocks have addresses.
  bool addressable = false;
  /// It is to be published, and so gets a segment of its own.
  bool dedicated = false;
  /// It is for work on this stream, and so need not wait for earlier work there.
  std::optional<Stream> stream;
};

class BankChooser {
 public:
  /// A full bank waits up to `timeout` for blocks that were freed while still in use.
  BankChooser(std::mutex& mutex, BankTable& banks, BlockTable& blocks, Supplier& supplier,
              Clock::duration timeout)
      : mutex_(mutex), banks_(banks), blocks_(blocks), supplier_(supplier), timeout_(timeout) {}

  /// kNoBlock if the daemon would have to be asked.
  BlockId AllocateCached(const BlockRequest& request);
  BlockId Allocate(const BlockRequest& request);
  /// If a request was served by an overflow bank: the names of the bank it meant, and of that one.
  std::optional<std::pair<std::string, std::string>> Overflow(const BlockRequest& request,
                                                              uint32_t bank_id);

 private:
  // These take the arena's lock.
  BlockId AllocateWithoutDaemon(const BlockRequest& request);
  BlockId AllocateWithDaemon(const BlockRequest& request);
  BlockId CutOrLease(const Chain& chain, Supplier::Order order, const BlockRequest& request);
  bool AwaitRoom(const Chain& chain, const BlockRequest& request, Deadline deadline);

  // These need it held.
  BlockId CutCached(const BlockRequest& request);
  BlockId Cut(Pool& pool, const BlockRequest& request);
  void CheckLimits(const Pool& pool, const BlockRequest& request) const;
  uint64_t PreferredSize(const Chain& chain) const;
  Chain::const_iterator PoolGranted(const Chain& chain, const Supplier::Order& order,
                                    const Supplier::Delivery& delivery) const;

  std::mutex& mutex_;
  BankTable& banks_;
  BlockTable& blocks_;
  Supplier& supplier_;
  const Clock::duration timeout_;
};

}  // namespace mtier::client
