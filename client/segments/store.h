#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "client/base/fork.h"
#include "common/checksums.h"

namespace mtier::client {

/// In bytes, each a multiple of kPageBytes.
struct PageRange {
  uint64_t offset = 0;
  uint64_t length = 0;
};

/// Where the pages of a segment with no address are: in a file, or at an agent.
///
/// Thread-safe. A read or write is of ranges, whose bytes lie end to end in memory. It returns or
/// throws only when it can no longer touch that memory, or land on top of a later write. It throws
/// kDataLoss for damage, which another try may not meet.
class Store {
 public:
  struct Traits {
    /// In words, for errors. Stores in one place share workers, which those elsewhere never wait
    /// for.
    std::string place;
    /// More at once would only wait.
    unsigned most_requests = UINT32_MAX;
    uint64_t most_bytes = UINT64_MAX;
    /// Memory need not be aligned to pages.
    bool takes_any_address = false;
    /// Memory may be a GPU's. The agent then works out the checksums, since the CPU cannot.
    bool takes_gpu_memory = false;
  };

  virtual ~Store() = default;

  virtual const Traits& traits() const = 0;

  /// With a `digest`, the agent checks the pages before it sends them.
  virtual void ReadAt(std::span<const PageRange> ranges, std::span<std::byte> to,
                      std::optional<uint64_t> digest) = 0;
  /// `checksums` are those of the pages; with `agent_computes` they are filled in instead.
  virtual void WriteAt(std::span<const PageRange> ranges, std::span<const std::byte> from,
                       std::span<Checksum> checksums, bool agent_computes) = 0;

  /// Why all its pages are gone for good; empty while they are not.
  virtual std::string Loss() const { return {}; }
  /// The pages are to become a share, so that destroying this must not free them.
  virtual void KeepForShare() {}
};

/// A segment of the disk bank with this number.
std::unique_ptr<Store> NewFileStore(PrivateFd file, uint32_t bank_id);

}  // namespace mtier::client
