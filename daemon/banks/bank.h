// A bank makes segments of one kind of memory. It does no counting: the ledger says when a segment
// may be made, and the bank says whether the machine really has the memory.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"
#include "daemon/config/config.h"
#include "mtier/v1/types.pb.h"

namespace mtier::daemon {

/// One of the two is set, by the handle's type.
struct Handle {
  std::string bytes;
  Fd descriptor;
};

/// The client that a segment is made for.
struct Lessee {
  uint64_t client = 0;
  uint32_t uid = 0;
  uint32_t pid = 0;
  std::string job;
  std::string command;
};

/// Fresh memory that nobody else has held. Destroying it frees the memory, which may be slow.
class Segment {
 public:
  virtual ~Segment() = default;

  /// `type` is one of the bank's. May be called again, from any thread.
  virtual Handle Export(v1::HandleType type) const = 0;

  /// Makes the bytes final, and later exports read-only, where the memory allows that. May be slow.
  /// Throws Failure, and changes nothing, while a process could still write through a mapping.
  virtual void Seal() {}

  /// Whether a process is known to still hold an exported handle or its mapping.
  virtual bool InUse() const = 0;
};

/// What is fixed when a bank opens.
struct BankFacts {
  v1::BankKind kind = v1::BANK_KIND_UNSPECIFIED;
  uint64_t capacity = 0;       // as configured; the ledger has the present one
  uint64_t most_capacity = 0;  // what the machine has
  uint64_t granularity = 0;
  std::vector<v1::HandleType> handle_types;  // best first
  std::string gpu_uuid;
  std::optional<uint32_t> numa_node;
  /// Whether a client can map its segments. Otherwise it reads and writes them in pages.
  bool addressable = true;
};

/// Thread-safe. Outlives its segments.
class Bank {
 public:
  virtual ~Bank() = default;

  virtual const BankFacts& facts() const = 0;

  /// Begins any background work. A bank that is only being checked is never started.
  virtual void Start() = 0;

  /// Whether the GPU with this UUID is not known to be cut off from the bank's memory.
  virtual bool ReachableFrom(const std::string& gpu_uuid) const = 0;

  /// `size` is a multiple of the granularity, and all of it is backed on return. May be slow.
  /// Throws Failure, with kOutOfMemory if the machine is short.
  virtual std::unique_ptr<Segment> Create(uint64_t size, const Lessee& lessee) = 0;

  /// The capacity that `size` means on this machine. Throws Failure if the bank cannot have it.
  virtual uint64_t Measure(const Setting& size) const = 0;

  /// `capacity` comes from Measure. May be slow.
  virtual void Resize(uint64_t /*capacity*/) {}

  /// The machine is short: frees any memory that is held ahead of need. May be slow.
  virtual void Shed() {}

  /// Fills in `detail`, `fallbacks` and `reserve_bytes`, and may correct the rest.
  virtual void Describe(v1::Bank& bank) const = 0;
};

/// Checks the settings against the machine. Throws Failure with the file and line.
std::unique_ptr<Bank> OpenBank(const BankConfig& config);

/// For each kind: the `size` setting in bytes, where `most` are there to be had, in `what`.
uint64_t ReadCapacity(const Setting& size, uint64_t granularity, uint64_t most,
                      std::string_view what);

}  // namespace mtier::daemon
