#include "client/segments/host_segment.h"

#include <sys/mman.h>

#include <mutex>

#include "client/segments/gpu.h"
#include "common/mapping.h"

namespace mtier::client {
namespace {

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
    if (!pinning_) return;
    pinning_.reset();  // the pages count until they are unlocked
    wiring().Give(size());
  }

  Extent Reach(int device, uint64_t offset) final {
    const std::lock_guard lock(mutex_);
    if (!pinning_ && pinnable_ && wiring().Take(size())) PinFor(device);
    if (pinning_) return pinning_->Reach(device, offset);
    return {address() + offset, size() - offset, true};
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
  void PinFor(int device) {
    try {
      pinning_ = Pin(host(), size(), device, read_only() ? Access::kReadOnly : Access::kWritable);
    } catch (...) {
      wiring().Give(size());
      throw;
    }
    pinnable_ = pinning_ != nullptr;
    if (!pinnable_) wiring().Give(size());
  }

  std::unique_ptr<Mapping> mapping_;
  std::mutex mutex_;
  std::unique_ptr<Pinning> pinning_;
  bool pinnable_ = true;
};

class LeasedSegment final : public HostSegment {
 public:
  LeasedSegment(std::shared_ptr<Lease> lease, uint64_t size, PrivateFd memfd)
      : HostSegment(std::move(lease), size, Access::kWritable, memfd), memfd_(std::move(memfd)) {
    Populate(mapping());
  }
  ~LeasedSegment() override { memfd_.CopyToChildren(nullptr, 0); }

  std::byte* Expose() override {
    std::call_once(exposed_, [this] { memfd_.CopyToChildren(host(), size()); });
    return host();
  }

 private:
  PrivateFd memfd_;  // kept so that a child can map it privately
  std::once_flag exposed_;
};

// Mapped twice. The program's view is copy-on-write, so that a stray write neither kills it nor
// reaches anyone else. Pinning that would copy every page, so transfers use a read-only mapping.
class SealedSegment final : public HostSegment {
 public:
  SealedSegment(std::shared_ptr<Lease> lease, uint64_t size, const PrivateFd& memfd)
      : HostSegment(std::move(lease), size, Access::kReadOnly, memfd),
        view_(MapForThisProcess(memfd, size, Mapping::Access::kCopyOnWrite)) {}

  std::byte* Expose() override {
    std::call_once(exposed_, [this] {
      madvise(view_->data(), size(), MADV_DOFORK);
      Populate(*view_);
    });
    return view_->data();
  }

 private:
  std::unique_ptr<Mapping> view_;
  std::once_flag exposed_;
};

}  // namespace

std::unique_ptr<Segment> MapHostSegment(std::shared_ptr<Lease> lease, uint64_t size, Access access,
                                        PrivateFd memfd) {
  if (access == Access::kReadOnly)
    return std::make_unique<SealedSegment>(std::move(lease), size, memfd);
  return std::make_unique<LeasedSegment>(std::move(lease), size, std::move(memfd));
}

}  // namespace mtier::client
