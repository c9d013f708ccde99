// A bank makes segments of one kind of memory. It does no counting: the ledger says when a segment
// may be made, and the bank says whether the machine really has the memory.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"
#include "daemon/call/call_context.h"
#include "daemon/config/config.h"
#include "mtier/v1/service.pb.h"

namespace mtier::daemon {

class RemoteShareStore;

/// One of the two is set, by the handle's type.
struct Handle {
  std::string bytes;
  Fd descriptor;
};

/// A bank cannot serve for now. Its agent is out of reach: kNotYet within the grace period, and
/// otherwise kUnavailable. Or its GPU is not open yet: kUnavailable. The message is the bare
/// reason.
class Offline : public Failure {
 public:
  using Failure::Failure;
};

struct SegmentRequest {
  CallContext call;
  /// A bank that other nodes draw on too may grant as little as this.
  std::optional<uint64_t> least;
};

/// What only an agent knows of its bank, as last seen.
struct RemoteUsage {
  uint64_t capacity = 0;       // for this node's leases and the shares together
  uint64_t shared = 0;         // by any node
  uint64_t most_capacity = 0;  // that the agent has for it
};

/// What a bank stores beside a share's bytes.
struct ShareRecord {
  uint32_t uid = 0;
  std::string name;
  std::shared_ptr<const std::string> manifest;
  bool is_public = false;
  uint64_t serial = 0;  // greater for a later version
  uint64_t version_id = 0;
  uint64_t replaced_version_id = 0;
  std::string bank;
  Gids allow_groups;  // that bank's
};

/// Fresh memory that nobody else has held. Destroying it frees the memory, which may be slow.
class Segment {
 public:
  virtual ~Segment() = default;

  /// `type` is one of the bank's. May be called again, from any thread.
  virtual Handle Export(v1::HandleType type) const = 0;

  /// Where it cannot be exported as every type of its bank's.
  virtual std::optional<v1::HandleType> sole_handle_type() const { return std::nullopt; }

  /// Its size, where the bank chose that.
  virtual std::optional<uint64_t> granted_bytes() const { return std::nullopt; }

  /// Makes the bytes final, and later exports read-only, where the memory allows that. May be slow.
  /// Throws Failure, and changes nothing, while a process could still write to it.
  virtual void Seal() {}

  /// Whether a process is known to still hold an exported handle or its mapping.
  virtual bool InUse() const = 0;

  /// Only in a bank with remote_shares. Turns the sealed segment into a share there. Throws
  /// Offline, or Failure with what the agent refused.
  virtual v1::Share PublishAtAgent(const CallContext& call, const v1::PublishRequest& request);

  /// Nobody is to have it any more. Quick: it only queues the word to an agent.
  virtual void BeginRelease() {}
  /// Follows BeginRelease. May be slow, and is repeated until the segment is not InUse.
  virtual void End() noexcept {}

  // The rest do nothing in a bank that keeps nothing across a restart. All may be slow, and throw
  // Failure. The caller lets only one thread at a time work on a share's name.

  /// Makes a sealed segment outlive the daemon and a power cut. In one step, it takes the place of
  /// what its bank has stored under that name, which must have been pinned.
  virtual void Store(const ShareRecord& /*record*/) {}

  /// Keeps a stored segment readable, for as long as this object lives, whatever takes its place.
  virtual void Pin() {}

  /// Undoes Store for a pinned segment, as lastingly. Leaves alone one that has taken its place.
  virtual void Unstore() {}

  /// Updates the record of a share that can outlast its bank. Quick, and does not throw.
  virtual void RecordGroups(const Gids& /*allow_groups*/) {}
};

/// What a bank finds of an earlier daemon's shares.
struct StoredShare {
  std::shared_ptr<Segment> segment;
  std::string label;   // the ShareFileName of its user and name
  std::string damage;  // where it is and why it cannot be used; the rest is then unknown
  ShareRecord record;
  uint64_t size = 0;
  bool transient = false;
};

/// What is fixed when a bank opens.
struct BankFacts {
  v1::BankKind kind = v1::BANK_KIND_UNSPECIFIED;
  uint64_t capacity = 0;       // when it opened; the ledger has the present one
  uint64_t most_capacity = 0;  // what the machine has
  uint64_t granularity = 0;
  std::vector<v1::HandleType> handle_types;  // best first
  std::string gpu_uuid;
  std::optional<uint32_t> numa_node;
  /// Whether a client can map its segments. Otherwise it reads and writes them in pages.
  bool addressable = true;
  /// Null for a bank on this node. Equal for banks with one agent's address and token.
  const void* agent = nullptr;
};

/// Thread-safe. Outlives its segments.
class Bank {
 public:
  virtual ~Bank() = default;

  virtual const BankFacts& facts() const = 0;

  /// Takes what it must have to itself, and begins any background work. A bank that is only being
  /// checked is never started.
  virtual void Start() = 0;

  /// For a bank that was started and will never serve: removes what Start made that would outlast
  /// this object.
  virtual void UndoStart() noexcept {}

  /// Called once, after Start.
  virtual std::vector<StoredShare> Recover() { return {}; }

  /// Why Recover passed over the shares that are stored here, or "".
  virtual std::string WhySharesAreHidden() const { return ""; }

  /// Whether the GPU with this UUID is not known to be cut off from the bank's memory.
  virtual bool ReachableFrom(const std::string& gpu_uuid) const = 0;

  /// Asks afresh whether the bank can serve. Throws Offline, or returns why no client can use it,
  /// or "". May be slow.
  virtual std::string CheckReady(const CallContext& /*call*/) const { return ""; }

  /// `size` is a multiple of the granularity, and all of it is backed on return. May be slow.
  /// Throws Failure, with kOutOfMemory if the machine is short.
  virtual std::unique_ptr<Segment> Create(uint64_t size, const SegmentRequest& request) = 0;

  /// The capacity that `size` means on this machine. Throws Failure if the bank cannot have it.
  virtual uint64_t Measure(const Setting& size) const = 0;

  /// `capacity` comes from Measure. May be slow.
  virtual void Resize(uint64_t /*capacity*/) {}

  /// Takes up what a reload may change. The settings have been checked by opening another bank with
  /// them, which had this capacity; 0 also retires it. May be slow.
  virtual void Reconfigure(const Table& /*settings*/, uint64_t capacity) { Resize(capacity); }

  /// A segment that an earlier run made is found to take so much of the bank, and then is gone.
  virtual void Count(uint64_t /*size*/) {}
  virtual void Uncount(uint64_t /*size*/) {}

  /// The machine is short: frees any memory that is held ahead of need. May be slow.
  virtual void Shed() {}

  /// Fills in `detail`, `fallbacks` and `reserve_bytes`, and may correct the rest.
  virtual void Describe(v1::Bank& bank) const = 0;

  // The rest do nothing in a bank on this node. Only a refresh may be slow.

  virtual std::optional<RemoteUsage> remote_usage() const { return std::nullopt; }
  /// Null where this daemon keeps the names of the bank's shares.
  virtual const RemoteShareStore* remote_shares() const { return nullptr; }
  /// Brings the figures up to date in two steps, so that several agents are asked at once.
  virtual void BeginRefresh(Deadline /*began*/) const {}
  virtual void AwaitRefresh(Deadline /*began*/) const {}
  /// Why the client reaches the agent over TCP, or "" if it does over UCX.
  virtual void NotePath(ClientId /*client*/, const std::string& /*fallback*/) {}
  /// The client has gone, and all that it has at the agent is to end.
  virtual void ForgetClient(ClientId /*client*/) {}
  /// The daemon is stopping, and its clients are not: nothing is released from here on.
  virtual void Stop() {}
};

/// For each kind: the `size` setting in bytes, where `most` are there to be had, in `what`.
uint64_t ReadCapacity(const Setting& size, uint64_t granularity, uint64_t most,
                      std::string_view what);

}  // namespace mtier::daemon
