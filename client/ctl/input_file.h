#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <string>

#include "common/fd.h"

namespace mtier::ctl {

/// A regular file that must stay as it was when opened. It is read and not mapped, since a mapping
/// of a file that shrinks is SIGBUS.
class InputFile {
 public:
  explicit InputFile(std::string path);

  const std::string& path() const { return path_; }
  uint64_t size() const { return static_cast<uint64_t>(opened_.st_size); }

  /// Reads all of `length`, or throws.
  void Read(uint64_t offset, void* to, uint64_t length) const;
  /// Throws if what was read may be a mixture of two versions, or only a part of the file.
  void CheckUnchanged() const;

 private:
  [[noreturn]] void FailChanged(const char* how) const;

  std::string path_;
  Fd fd_;
  struct stat opened_ {};
};

}  // namespace mtier::ctl
