// A segment of a disk or dpu bank: pages in a store, and the checksum of each.
//
// The checksums of a lease are made and kept in this process, so they cover everything between: the
// wire, the agent and the drive, and writes that were lost or went astray. Those of a share follow
// its pages in the store, and are read as they are needed.
#pragma once

#include <mutex>
#include <vector>

#include "client/segments/segment.h"
#include "client/segments/store.h"

namespace mtier::client {

/// Threads may use it at once, as long as none writes a page that another uses.
class StagedSegment final : public Segment {
 public:
  enum class Purpose { kBlocks, kPublishing, kAttached };
  enum class Memory { kCpu, kGpu };

  /// `bytes` is all that the store has.
  StagedSegment(std::shared_ptr<Lease> lease, uint64_t bytes, Purpose purpose,
                std::unique_ptr<Store> store);

  const Store::Traits& traits() const { return store_->traits(); }

  /// Each tries again a few times on damage, and then throws kDataLoss. Pages that were never
  /// written are read as they are, and only into host memory.
  void Read(std::span<const PageRange> ranges, std::span<std::byte> to, Memory memory);
  void Write(std::span<const PageRange> ranges, std::span<const std::byte> from, Memory memory);

  /// How many bytes of these hold something.
  uint64_t Written(std::span<const PageRange> ranges) const;

  void Discard(uint64_t offset, uint64_t length) override;
  void Seal() override;
  bool Lost() const override { return !store_->Loss().empty(); }
  void CheckIntact() const override;

 private:
  void RetryOnDamage(const std::function<void(bool again)>& attempt) const;
  void Verify(std::span<const PageRange> ranges, const std::byte* pages,
              std::span<const Checksum> expected) const;
  std::vector<Checksum> Expected(std::span<const PageRange> ranges, bool afresh);
  void Load(const PageRange& range, bool afresh);

  const Purpose purpose_;
  const std::unique_ptr<Store> store_;
  // By page. Bytes rather than bits, so that threads on different pages share nothing.
  std::vector<Checksum> checksums_;
  std::vector<uint8_t> known_;
  std::mutex loading_;  // of both, for a share, whose readers may want the same page
};

}  // namespace mtier::client
