#include "client/arena/host_segment.h"

#include <sys/mman.h>

#include <cstring>
#include <mutex>

#include "client/arena/gpu.h"
#include "common/mapping.h"

namespace mtier::client {
namespace {

std::unique_ptr<Mapping> MapForThisProcess(const PrivateFd& memfd, uint64_t size) {
  const NoFork no_fork;
  auto mapping = std::make_unique<Mapping>(memfd.get(), size);
  madvise(mapping->data(), size, MADV_DONTFORK);
  return mapping;
}

class HostSegment final : public Segment {
 public:
  HostSegment(std::shared_ptr<Lease> lease, uint64_t size, PrivateFd memfd)
      : Segment(std::move(lease), size),
        memfd_(std::move(memfd)),
        mapping_(MapForThisProcess(memfd_, size)) {
    MappedAt(reinterpret_cast<uintptr_t>(mapping_->data()), kHost);
    // Shared memory mapped for reading is writable too, and the kernel maps it many pages a fault.
    // Where this is refused, the first copy takes the faults instead.
    madvise(mapping_->data(), size, MADV_POPULATE_READ);
  }
  ~HostSegment() override { memfd_.CopyToChildren(nullptr, 0); }

  Extent Reach(int device, uint64_t offset) override {
    const std::lock_guard lock(mutex_);
    if (!pinning_) pinning_ = Pin(host(), size(), device);
    return pinning_->Reach(device, offset);
  }

  void CopyWithHost(Direction direction, uint64_t offset, std::byte* pointer,
                    uint64_t length) override {
    std::byte* own = host() + offset;
    const bool write = direction == Direction::kWrite;
    std::memcpy(write ? own : pointer, write ? pointer : own, length);
  }

  void Expose() override {
    std::call_once(exposed_, [this] { memfd_.CopyToChildren(host(), size()); });
  }

 private:
  PrivateFd memfd_;  // kept so that a child can map it privately
  std::unique_ptr<Mapping> mapping_;
  std::once_flag exposed_;
  std::mutex mutex_;
  std::unique_ptr<Pinning> pinning_;
};

}  // namespace

std::unique_ptr<Segment> MapHostSegment(std::shared_ptr<Lease> lease, uint64_t size,
                                        PrivateFd memfd) {
  return std::make_unique<HostSegment>(std::move(lease), size, std::move(memfd));
}

}  // namespace mtier::client
