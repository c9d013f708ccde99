#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace mtier {

/// Reads and writes whole pages of a disk bank's file, and leaves none in the page cache, even
/// where O_DIRECT was refused. Offsets, lengths and addresses are multiples of kPageBytes.
/// Thread-safe. It does not own the descriptor.
class FileIo {
 public:
  explicit FileIo(int fd);

  /// Both throw Failure. What lies past the end of the file reads as zeros, and is left to the
  /// checksums.
  void ReadAt(uint64_t offset, std::span<std::byte> to) const;
  void WriteAt(uint64_t offset, std::span<const std::byte> from) const;

 private:
  void Evict(uint64_t offset, uint64_t length) const;

  int fd_;
  bool direct_;
};

}  // namespace mtier
