#include <sys/mman.h>

#include <map>
#include <mutex>

#include "client/segments/gpu.h"
#include "common/mapping.h"
#include "common/sizes.h"

namespace mtier::client {
namespace {

constexpr uint64_t kPinnedPartBytes = 64 * kMiB;

std::unique_ptr<Mapping> MapForThisProcess(const PrivateFd& memfd, uint64_t size,
                                           Mapping::Access access) {
  const NoFork no_fork;
  auto mapping = std::make_unique<Mapping>(memfd.get(), size, access);
  madvise(mapping->data(), size, MADV_DONTFORK);
  return mapping;
}

// Shared memory mapped for reading is writable too, and the kernel maps it many pages a fault.
// Where this is refused, the first use takes the faults instead.
void Populate(const Mapping& mapping) {
  madvise(mapping.data(), mapping.size(), MADV_POPULATE_READ);
}

class HostSegment : public Segment {
 public:
  ~HostSegment() override {
    for (auto& [start, pinning] : parts_) {
      if (!pinning) continue;
      pinning.reset();  // the pages count until they are unlocked
      pinned_budget().Give(LengthAt(start));
    }
  }

  Extent GpuExtent(int device, uint64_t offset) final {
    const std::lock_guard lock(mutex_);
    const uint64_t start = RoundDown(offset, part_bytes_);
    if (!parts_.contains(start) && pinned_budget().Take(LengthAt(start))) PinPart(device, start);
    const auto part = parts_.find(start);
    if (part != parts_.end() && part->second)
      return part->second->GpuExtent(device, offset - start);
    return {address() + offset, start + LengthAt(start) - offset, true};
  }

  void PrepareGpuView() final {
    const std::lock_guard lock(mutex_);
    if (parts_.empty()) part_bytes_ = size();
  }

 protected:
  HostSegment(std::shared_ptr<Lease> lease, uint64_t size, Access access, const PrivateFd& memfd)
      : Segment(std::move(lease), size, access),
        mapping_(MapForThisProcess(
            memfd, size, read_only() ? Mapping::Access::kReadOnly : Mapping::Access::kWritable)) {
    MappedAt(reinterpret_cast<uintptr_t>(mapping_->data()), kHost);
  }

  const Mapping& mapping() const { return *mapping_; }

 private:
  uint64_t LengthAt(uint64_t start) const { return std::min(part_bytes_, size() - start); }

  void PinPart(int device, uint64_t start) {
    const uint64_t length = LengthAt(start);
    const Access access = read_only() ? Access::kReadOnly : Access::kWritable;
    try {
      parts_[start] = Pin(host() + start, length, device, access);
    } catch (...) {
      pinned_budget().Give(length);
      throw;
    }
    if (!parts_[start]) pinned_budget().Give(length);
  }

  std::unique_ptr<Mapping> mapping_;
  std::mutex mutex_;
  // A share may be of any size, so it is pinned as far as it is read. A leased segment is pinned
  // whole: the program may view it, and its own copies cannot cross from one part to the next.
  uint64_t part_bytes_ = read_only() ? kPinnedPartBytes : size();
  std::map<uint64_t, std::unique_ptr<Pinning>> parts_;  // by offset; null if the driver refused
};

class LeasedSegment final : public HostSegment {
 public:
  LeasedSegment(std::shared_ptr<Lease> lease, uint64_t size, PrivateFd memfd)
      : HostSegment(std::move(lease), size, Access::kWritable, memfd), memfd_(std::move(memfd)) {
    Populate(mapping());
  }
  ~LeasedSegment() override { memfd_.CopyToChildren(nullptr, 0); }

  std::byte* HostView() override {
    std::call_once(viewed_, [this] { memfd_.CopyToChildren(host(), size()); });
    return host();
  }

 private:
  PrivateFd memfd_;  // kept so that a child can map it privately
  std::once_flag viewed_;
};

// Mapped twice. The program's view is copy-on-write, so that a stray write neither kills it nor
// reaches anyone else. Pinning that would copy every page, so transfers use a read-only mapping.
class SealedSegment final : public HostSegment {
 public:
  SealedSegment(std::shared_ptr<Lease> lease, uint64_t size, const PrivateFd& memfd)
      : HostSegment(std::move(lease), size, Access::kReadOnly, memfd),
        view_(MapForThisProcess(memfd, size, Mapping::Access::kCopyOnWrite)) {}

  std::byte* HostView() override {
    std::call_once(viewed_, [this] {
      madvise(view_->data(), size(), MADV_DOFORK);
      Populate(*view_);
    });
    return view_->data();
  }

 private:
  std::unique_ptr<Mapping> view_;
  std::once_flag viewed_;
};

}  // namespace

std::unique_ptr<Segment> MapHostSegment(std::shared_ptr<Lease> lease, uint64_t size, Access access,
                                        PrivateFd memfd) {
  if (access == Access::kReadOnly)
    return std::make_unique<SealedSegment>(std::move(lease), size, memfd);
  return std::make_unique<LeasedSegment>(std::move(lease), size, std::move(memfd));
}

}  // namespace mtier::client
