// A leased segment as this process sees it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "client/base/fork.h"
#include "client/segments/pinned_budget.h"
#include "client/segments/transfer.h"

namespace mtier::client {

/// Says whether the run of the daemon that granted a lease goes on. It may outlive the lease.
using DaemonWatch = std::function<bool()>;

/// Ends when it is destroyed.
class Lease {
 public:
  virtual ~Lease() = default;
  virtual DaemonWatch Watch() const = 0;
};

[[noreturn]] inline void FailLost() {
  Fail(Code::kDataLoss,
       "mtierd has stopped, and a bank with handle=ipc ends with it. Use handle=auto for tensors "
       "that must outlive the daemon");
}

[[noreturn]] inline void FailUnaddressable() {
  Fail(Code::kInvalidArgument,
       "the data is in a disk or dpu bank, where it has no address to view. Copy it out instead, "
       "or keep it in a host or gpu bank");
}

/// Bytes that one copy may cover.
struct Extent {
  uint64_t address = 0;
  uint64_t length = 0;
  /// Host memory that is not pinned: the driver can copy it, slowly, and no kernel can use it.
  bool pageable = false;
};

/// A share's segment can only be read.
enum class Access { kWritable, kReadOnly };

/// Thread-safe. Destroying it unmaps the memory and then ends the lease, which may be slow.
class Segment {
 public:
  virtual ~Segment() = default;

  uint64_t size() const { return size_; }
  bool read_only() const { return access_ == Access::kReadOnly; }
  const std::shared_ptr<Lease>& lease() const { return lease_; }
  /// If not, it is a StagedSegment.
  bool addressable() const { return address_ != 0; }
  /// Where it is mapped, and whose address that is.
  uint64_t address() const { return address_; }
  int device() const { return device_; }
  /// Null unless the CPU can use the memory.
  std::byte* host() const {
    return device_ == kHost ? reinterpret_cast<std::byte*>(address_) : nullptr;
  }

  /// How a GPU reaches the bytes from `offset` on. The first call for each may be slow.
  virtual Extent GpuExtent(int /*device*/, uint64_t /*offset*/) { FailUnaddressable(); }
  /// The program is about to be given what GpuExtent returns.
  virtual void PrepareGpuView() {}
  /// For a GPU's memory: copies to or from the host's, and returns when that is done.
  virtual void CopyWithHost(Direction, uint64_t /*offset*/, std::byte*, uint64_t /*length*/) {
    FailUnaddressable();
  }
  /// Where the program itself may use it with the CPU; null if nowhere.
  virtual std::byte* HostView() { return nullptr; }

  /// For a program whose kernels will use it: finds its pages' L2 sides, once, if it lies on
  /// `device`. That only saves power, so it never fails.
  virtual void ProbePages(int /*device*/) {}

  /// The block there has gone, and its bytes no longer matter. Quick.
  virtual void Discard(uint64_t /*offset*/, uint64_t /*length*/) {}
  /// Completes it as a share, once its writes have ended. May be slow.
  virtual void Seal() {}

  /// Before any use: what its pinned bytes count against. That must outlive it.
  void ChargeTo(PinnedBudget& budget) { pinned_budget_ = &budget; }

  /// Empty unless the memory goes with the daemon. What is copied after that is undefined, so an
  /// engine asks both before and after.
  const DaemonWatch& watch() const { return watch_; }
  virtual bool Lost() const { return watch_ && !watch_(); }
  virtual void CheckIntact() const {
    if (Lost()) FailLost();
  }

 protected:
  Segment(std::shared_ptr<Lease> lease, uint64_t size, Access access = Access::kWritable)
      : lease_(std::move(lease)), size_(size), access_(access) {}

  PinnedBudget& pinned_budget() const { return *pinned_budget_; }

  /// Each once, from the constructor.
  void EndsWithDaemon() { watch_ = lease_->Watch(); }
  void MappedAt(uint64_t address, int device) {
    address_ = address;
    device_ = device;
  }

 private:
  std::shared_ptr<Lease> lease_;
  DaemonWatch watch_;
  uint64_t size_;
  Access access_;
  PinnedBudget* pinned_budget_ = nullptr;
  uint64_t address_ = 0;
  int device_ = kHost;
};

/// Maps a memfd whose pages are all present.
std::unique_ptr<Segment> MapHostSegment(std::shared_ptr<Lease> lease, uint64_t size, Access access,
                                        PrivateFd memfd);

}  // namespace mtier::client
