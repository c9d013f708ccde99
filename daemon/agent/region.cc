#include "daemon/agent/region.h"

#include <sys/mman.h>

#include <cstring>

namespace mtier::daemon::agent {

Region::Region(Fd descriptor, v1::HandleType type, uint64_t size, bool writable)
    : size_(size), writable_(writable) {
  if (type == v1::HANDLE_TYPE_FILE) {
    descriptor_ = std::move(descriptor);
    file_.emplace(descriptor_.get());
    return;
  }
  mapping_.emplace(descriptor.get(), size,
                   writable ? Mapping::Access::kWritable : Mapping::Access::kReadOnly);
  if (!writable) return;  // UCX registers memory only for writing
  long_lived_.emplace(std::span(mapping_->data(), size));
  // A write would fault each page by itself, where a read maps many at once, and writable too.
  // A kernel before 5.14 refuses this, and is only slower.
  madvise(mapping_->data(), size, MADV_POPULATE_READ);
}

void Region::Read(uint64_t offset, std::span<std::byte> to) const {
  if (file_) return file_->ReadAt(offset, to);
  std::memcpy(to.data(), memory() + offset, to.size());
}

void Region::Write(uint64_t offset, std::span<const std::byte> from) const {
  if (file_) return file_->WriteAt(offset, from);
  std::memcpy(memory() + offset, from.data(), from.size());
}

}  // namespace mtier::daemon::agent
