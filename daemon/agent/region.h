#pragma once

#include <optional>
#include <span>

#include "common/fd.h"
#include "common/file_io.h"
#include "common/mapping.h"
#include "common/wire/long_lived_memory.h"
#include "mtier/v1/types.pb.h"

namespace mtier::daemon::agent {

/// A segment as the agent reaches it for a holder: a host bank's is mapped, and a disk bank's is an
/// open file. Thread-safe. Callers keep their ranges inside it, and in whole pages.
class Region {
 public:
  /// May be slow. Throws Failure.
  Region(Fd descriptor, v1::HandleType type, uint64_t size, bool writable);

  uint64_t size() const { return size_; }
  bool writable() const { return writable_; }
  /// Null for a file.
  std::byte* memory() const { return mapping_ ? mapping_->data() : nullptr; }

  /// Both throw Failure.
  void Read(uint64_t offset, std::span<std::byte> to) const;
  void Write(uint64_t offset, std::span<const std::byte> from) const;

 private:
  uint64_t size_;
  bool writable_;
  std::optional<Mapping> mapping_;
  std::optional<wire::LongLivedMemory> long_lived_;
  Fd descriptor_;
  std::optional<FileIo> file_;
};

}  // namespace mtier::daemon::agent
