#include "common/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "common/failure.h"

namespace mtier {

uint64_t MachinePageBytes() { return static_cast<uint64_t>(sysconf(_SC_PAGESIZE)); }

Mapping::Mapping(int fd, uint64_t size, Access access) : size_(size) {
  const auto fail = [size](int error) { FailErrno(error, "map " + FormatSize(size)); };
  const uint64_t span = size + kHugePageBytes;
  void* range = mmap(nullptr, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) fail(errno);
  const auto start = reinterpret_cast<uintptr_t>(range);
  const uint64_t before = RoundUp(start, kHugePageBytes) - start;
  data_ = static_cast<std::byte*>(range) + before;
  const int protection = access == Access::kReadOnly ? PROT_READ : PROT_READ | PROT_WRITE;
  const int sharing = access == Access::kCopyOnWrite ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
  const int backing = fd == kNoFile ? MAP_ANONYMOUS : 0;
  if (mmap(data_, size, protection, sharing | backing | MAP_FIXED, fd, 0) == MAP_FAILED) {
    const int error = errno;
    munmap(range, span);
    fail(error);
  }
  if (before > 0) munmap(range, before);
  munmap(data_ + size, kHugePageBytes - before);
}

Mapping::~Mapping() { munmap(data_, size_); }

}  // namespace mtier
