// Gives out blocks from the segments it has, and leases another only when none fits. Empty segments
// stay until the daemon asks for them, so a warm program makes no call and no system call.
//
// One lock guards everything, and is never held while waiting or calling the supplier: the daemon
// may answer a lease only after this client, too, has answered its request to trim.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/arena/blocks.h"
#include "client/arena/supplier.h"
#include "client/engines/engine.h"
#include "mtier/mtier.h"

namespace mtier::client {

/// Thread-safe. Refusals are thrown as Failure.
class Arena {
 public:
  struct Request {
    std::string_view bank;  // "" for the daemon's choice
    uint64_t size = 0;
    int device = kHost;
  };

  struct Place {
    Segment* segment = nullptr;  // valid while the block is
    uint64_t offset = 0;
    uint64_t size = 0;
    uint32_t bank_id = 0;
  };

  /// A full bank waits up to `patience` for blocks that were freed while still in use.
  Arena(Supplier& supplier, uint64_t owner, Clock::duration patience)
      : supplier_(supplier), patience_(patience), blocks_(owner) {}

  /// kNoBlock if the daemon would have to be asked.
  BlockId AllocateCached(const Request& request);
  BlockId Allocate(const Request& request);
  /// As Allocate, but in the bank itself, and leasing no more than is asked for.
  BlockId AllocateExactly(const Request& request);
  void Free(BlockId id, std::vector<TransferPtr> fences);
  Place Locate(BlockId id);

  /// Submits the spans to `engine`, ordered after each block's earlier transfers.
  TransferPtr Submit(Engine& engine, std::span<const mtier_span> spans, Batch& batch);

  /// The number of the bank that `text` means.
  uint32_t BankId(std::string_view text);
  /// By bank number.
  std::map<uint32_t, Blocks::Usage> Usage();
  /// Gives up the empty segments of these banks, and those that become empty in a moment.
  void Trim(const std::vector<uint32_t>& bank_ids);
  /// Stops cutting blocks from segments that have gone with the daemon.
  void AbandonLost();
  std::vector<TransferPtr> Unfinished();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Pool {
    Blocks::Pool index = 0;
    Supplier::Bank bank;
    bool abandoned = false;
    // Pieces this large were refused just now, and go to an overflow bank without asking again.
    uint64_t refused_size = 0;
    Deadline refused_until;
    std::mutex leasing;  // so that threads which miss together take one lease between them
  };
  using Chain = std::vector<Pool*>;

  struct Route {
    std::string text;
    int device = kHost;
    Chain chain;
  };

  const Chain* KnownChain(std::string_view text, int device) const;
  Chain FetchChain(std::string_view text, int device, uint64_t epoch);
  Pool& PoolOf(const Supplier::Bank& bank);
  BlockId CutCached(const Chain& chain, uint64_t size);
  BlockId Obtain(const Request& request, bool exactly);
  BlockId CutOrLease(const Chain& chain, Supplier::Order order, uint64_t size);
  bool AwaitRoom(const Chain& chain, uint64_t size, Deadline deadline);
  void Collect(Lock& lock);
  void Claim(std::span<const mtier_span> spans, Batch& batch);
  void Unclaim(std::span<const mtier_span> spans, const TransferPtr* transfer, Direction direction);

  Supplier& supplier_;
  const Clock::duration patience_;

  // Held until the segments are gone, so that no trim ends while another still has some of them.
  std::mutex trimming_;
  std::mutex mutex_;
  std::condition_variable unclaimed_;
  Blocks blocks_;
  std::deque<Pool> pools_;  // by index
  std::vector<Route> routes_;
  uint64_t routes_epoch_ = 0;
};

}  // namespace mtier::client
