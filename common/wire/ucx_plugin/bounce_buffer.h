// RDMA goes straight to or from long-lived memory only. Other parts are copied through a buffer
// that is registered once. Registering them would cost as much, fails for read-only memory, and
// before Linux 5.12 leaves a hole in a child that is forked meanwhile.
#pragma once

#include <sys/mman.h>

#include <bit>
#include <optional>

#include "common/mapping.h"
#include "common/wire/ucx_plugin/context.h"

namespace mtier::wire::ucx {

class BounceBuffer {
 public:
  /// Where UCX is to find a part.
  struct Place {
    std::byte* data;
    /// Null if UCX is to see to that itself.
    void* registration = nullptr;
  };

  explicit BounceBuffer(const Context& context) : context_(context) {}

  /// The part itself, or this buffer, which must not be in use. Throws Failure.
  Place PlaceFor(std::span<const std::byte> part) {
    Place place = {const_cast<std::byte*>(part.data())};
    if (!context_.registrar || part.size() < kZeroCopyBytes) return place;
    place.registration = context_.options.registration_of(part, *context_.registrar);
    if (place.registration != nullptr || context_.takes_gpu_memory) return place;
    if (!mapping_ || mapping_->size() < part.size()) {
      registration_.reset();
      mapping_.emplace(Mapping::kNoFile, std::bit_ceil(part.size()), Mapping::Access::kCopyOnWrite);
      madvise(mapping_->data(), mapping_->size(), MADV_DONTFORK);  // or a fork could move its pages
      registration_ = context_.registrar->Register({mapping_->data(), mapping_->size()});
    }
    return {mapping_->data(), registration_.get()};
  }

 private:
  const Context& context_;
  std::optional<Mapping> mapping_;
  std::shared_ptr<void> registration_;
};

}  // namespace mtier::wire::ucx
