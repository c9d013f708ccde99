// Gives out blocks from the segments it has, and leases another only when none fits. Empty segments
// stay until the daemon asks for them, so a warm program makes no call and no system call.
//
// One lock guards everything, and is never held while waiting or calling the supplier: the daemon
// may answer a lease only after this client, too, has answered its request to trim.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/arena/blocks.h"
#include "client/arena/supplier.h"
#include "client/engines/engine.h"
#include "common/protocol.h"
#include "mtier/mtier.h"

namespace mtier::client {

/// Thread-safe. Refusals are thrown as Failure.
class Arena {
 public:
  struct Request {
    std::string_view bank;  // "" for the daemon's choice
    uint64_t size = 0;
    int device = kHost;
    /// Only to lease and keep room: in the bank itself, no more than is asked for, and under a
    /// block whose size is 0.
    bool reserve = false;
    /// Only from a bank whose blocks have addresses.
    bool addressable = false;
    /// It is for work on this stream, and so need not wait for earlier work there.
    std::optional<Stream> stream;
  };

  /// What Free leaves for Tidy to do.
  enum class Leftover { kNone, kNow, kLater };

  enum class Limit { kMemory, kCache, kWired };

  struct Figures : Blocks::Usage {
    uint64_t wired_bytes = 0;
    uint64_t memory_limit = 0;
    uint64_t cache_limit = 0;
    uint64_t wired_limit = 0;
  };

  struct Place {
    Segment* segment = nullptr;  // valid while the block is
    uint64_t offset = 0;
    uint64_t size = 0;
    uint32_t bank_id = 0;
    bool solo = false;
  };

  /// A full bank waits up to `patience` for blocks that were freed while still in use.
  Arena(Supplier& supplier, uint64_t owner, Clock::duration patience)
      : supplier_(supplier), patience_(patience), blocks_(owner) {}

  /// kNoBlock if the daemon would have to be asked.
  BlockId AllocateCached(const Request& request);
  BlockId Allocate(const Request& request);
  /// A block that is a whole segment, to be published.
  BlockId AllocateSolo(const Request& request);
  /// The same, for a segment that came another way.
  BlockId AdoptSolo(const Supplier::Bank& bank, std::unique_ptr<Segment> segment, uint64_t size);
  /// Ends a writable solo block whose transfers have ended, and hands over its segment.
  std::unique_ptr<Segment> SurrenderSolo(BlockId id);
  Leftover Free(BlockId id, std::vector<TransferPtr> fences);
  Place Locate(BlockId id);
  /// The CPU is given its address. A child forked from now on may view it, so once it is freed its
  /// memory is not used again while such a child lives.
  void NoteView(BlockId id);
  /// If a request was served by an overflow bank: the names of the bank it meant, and of that one.
  std::optional<std::pair<std::string, std::string>> Overflow(const Request& request,
                                                              uint32_t bank_id);

  /// Submits the spans to `engine`, ordered after each block's earlier transfers.
  TransferPtr Submit(Engine& engine, std::span<const mtier_span> spans, Batch& batch);

  /// A bank as in Request, or with no value all of them.
  using Scope = std::optional<std::string_view>;
  Figures Usage(Scope scope);
  void ResetPeak(Scope scope);
  /// Returns the limit before. Tidy applies a cache limit to what is cached already.
  uint64_t SetLimit(Scope scope, Limit limit, uint64_t bytes);

  /// Of one of the daemon's banks. What has moved counts from the last call to TakeActivity.
  struct Activity {
    uint64_t active_bytes = 0;
    uint64_t written_bytes = 0;
    uint64_t read_bytes = 0;
  };
  /// By bank number.
  std::map<uint32_t, Activity> TakeActivity();
  bool HasMoved();
  /// The numbers of these banks, and their active bytes together.
  std::pair<std::vector<uint32_t>, uint64_t> Survey(const std::set<std::string>& names);

  /// These are the banks of a new run of the daemon, which starts `epoch`.
  void Renumber(const std::vector<Supplier::Bank>& banks, uint64_t epoch);
  /// The daemon is asked anew what each name means.
  void ForgetRoutes();

  /// Gives up the empty segments of these banks, and those that become empty in a moment.
  void Trim(const std::vector<uint32_t>& bank_ids);
  void ClearCache(Scope scope);
  /// Gives up the segments of freed solo blocks, and cached ones over a limit. Returns whether
  /// there may be more to give up once some transfer has ended.
  bool Tidy();
  /// Stops cutting blocks from segments that have gone, with the daemon or an agent.
  void AbandonLost();
  std::vector<TransferPtr> Unfinished();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Of one bank, or of all.
  struct Limits {
    explicit Limits(Wiring* parent) : wiring(parent) {}
    void CopyFrom(const Limits& other) {
      memory = other.memory;
      cache = other.cache;
      wiring.SetLimit(other.wiring.limit());
    }

    uint64_t memory = kMaxBytes;
    uint64_t cache = kMaxBytes;
    Wiring wiring;
  };

  struct Pool {
    Pool(Blocks::Pool own, Wiring& total) : index(own), limits(&total) {}
    uint64_t CacheLimit() const { return abandoned ? 0 : limits.cache; }

    const Blocks::Pool index;
    Limits limits;
    Supplier::Bank bank;
    bool abandoned = false;
    bool unlisted = false;  // the daemon no longer has the bank, and its number may be another's
    uint64_t written_bytes = 0;
    uint64_t read_bytes = 0;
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

  static bool IsSame(const Supplier::Bank& one, const Supplier::Bank& other);
  const Chain* KnownChain(std::string_view text, int device) const;
  Chain FetchChain(std::string_view text, int device, uint64_t epoch);
  Pool& PoolOf(const Supplier::Bank& bank);
  Pool* PoolFor(Lock& lock, Scope scope);
  void CheckLimit(const Pool& pool, const Request& request) const;
  void CheckCacheable(const Pool& pool, uint64_t size) const;
  bool Fits(const Pool& pool, const Request& request) const;
  BlockId Cut(const Pool& pool, const Request& request);
  BlockId CutCached(const Chain& chain, const Request& request);
  BlockId Afresh(const std::function<BlockId()>& attempt);
  BlockId MakeDo(const Request& request);
  BlockId Obtain(const Request& request);
  BlockId ObtainSolo(const Request& request);
  std::pair<Chain, Supplier::Order> PlanOrder(const Request& request);
  uint64_t PreferredSize(const Chain& chain);
  BlockId CutOrLease(const Chain& chain, Supplier::Order order, const Request& request);
  Chain::const_iterator Granted(Chain::const_iterator begin, Chain::const_iterator end,
                                const Supplier::Order& order, Supplier::Delivery& delivery,
                                Lock& lock) const;
  std::vector<Blocks::Wait> Release(const std::function<bool(const Pool&)>& trim);
  /// Now, or once the retiring blocks are free.
  bool PassesCacheLimit(const Pool& pool) const {
    return blocks_.usage(pool.index).idle_bytes > pool.CacheLimit() ||
           blocks_.usage(std::nullopt).idle_bytes > limits_.cache;
  }
  bool AwaitRoom(const Chain& chain, const Request& request, Deadline deadline);
  void Collect(Lock& lock);
  void Claim(std::span<const mtier_span> spans, Batch& batch);
  void Unclaim(std::span<const mtier_span> spans, const TransferPtr* transfer, Direction direction);

  Supplier& supplier_;
  const Clock::duration patience_;

  // Held until the segments are gone, so that no trim ends while another still has some of them.
  std::mutex trimming_;
  std::mutex mutex_;
  std::condition_variable unclaimed_;
  Limits limits_{nullptr};
  std::deque<Pool> pools_;  // by index
  Blocks blocks_;           // after the limits that its segments count against
  std::vector<Route> routes_;
  uint64_t routes_epoch_ = 0;
  uint64_t renumbered_in_ = 0;
};

}  // namespace mtier::client
