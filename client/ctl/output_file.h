#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "common/fd.h"

namespace mtier::ctl {

/// A hidden name in a directory. The file of that name is removed on destruction, or if a signal
/// that can be caught ends the process. Only one may exist at a time.
class TemporaryName {
 public:
  explicit TemporaryName(int directory);
  TemporaryName(const TemporaryName&) = delete;
  TemporaryName& operator=(const TemporaryName&) = delete;
  ~TemporaryName();

  const char* c_str() const { return name_.c_str(); }

 private:
  int directory_;
  std::string name_;
};

/// A file that appears whole at Commit, or never. A symbolic link is followed. A file that is
/// replaced passes on its owner and permissions; anything but a regular file is refused.
class OutputFile {
 public:
  /// Takes the disk space at once, where the file system can.
  OutputFile(std::string path, uint64_t size);

  void Write(uint64_t offset, std::span<const std::byte> bytes);
  /// Once it returns, the file survives a power cut.
  void Commit();

 private:
  std::optional<struct stat> StatTarget() const;
  void Create(mode_t mode);
  void CopyPermissions(const struct stat& old);
  void MoveToTarget();
  [[noreturn]] void FailWriting(int error) const;

  std::string path_;  // as it was asked for
  uint64_t size_;
  uint64_t unflushed_ = 0;
  Fd directory_;
  std::string name_;  // in directory_
  Fd fd_;
  std::optional<TemporaryName> temporary_;
};

}  // namespace mtier::ctl
