#pragma once

#include <cstddef>
#include <cstdint>

#include "common/sizes.h"

namespace mtier {

inline constexpr uint64_t kHugePageBytes = 2 * kMiB;
/// MADV_COLLAPSE, from Linux 6.1, which is newer than some C libraries.
inline constexpr int kCollapse = 25;

uint64_t MachinePageBytes();

/// A mapping of a whole file, aligned so that its huge pages map as such.
class Mapping {
 public:
  enum class Access { kWritable, kReadOnly, kCopyOnWrite };
  /// For `fd`: fresh memory instead.
  static constexpr int kNoFile = -1;

  Mapping(int fd, uint64_t size, Access access = Access::kWritable);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }

 private:
  std::byte* data_;
  uint64_t size_;
};

}  // namespace mtier
