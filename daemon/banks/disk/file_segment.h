// One file of a disk bank. Until it is stored, a descriptor keeps it alive. After that its name
// does, so that thousands of shares cost no descriptors.
#pragma once

#include <string>

#include "common/mutex.h"
#include "daemon/banks/bank.h"
#include "daemon/banks/disk/directory.h"

namespace mtier::daemon {

class FileSegment final : public Segment {
 public:
  /// Makes a file, with all its blocks.
  FileSegment(Directory& directory, uint64_t size);
  /// Stands for a share's file that is there already, whose record has `checksum`.
  FileSegment(Directory& directory, std::string name, uint64_t checksum)
      : directory_(directory), stored_name_(std::move(name)), checksum_(checksum), sealed_(true) {}
  ~FileSegment() override;

  Handle Export(v1::HandleType type) const override;
  void Seal() override;
  bool InUse() const override;

  void Store(const ShareRecord& record) override;
  void Pin() override;
  void Unstore() override;

 private:
  explicit FileSegment(Directory& directory) : directory_(directory) {}

  Fd Open(int flags) const REQUIRES(mutex_);
  void RequireSameVersion() const REQUIRES(mutex_);
  bool HasHolder() const REQUIRES(mutex_);
  bool HasWriter() const REQUIRES(mutex_);

  Directory& directory_;
  uint64_t size_ = 0;  // of one that was created
  mutable Mutex mutex_;
  Fd file_ GUARDED_BY(mutex_);
  std::string temporary_name_ GUARDED_BY(mutex_);
  std::string stored_name_ GUARDED_BY(mutex_);
  uint64_t checksum_ GUARDED_BY(mutex_) = 0;  // of the stored record
  bool sealed_ GUARDED_BY(mutex_) = false;
  /// A second fsync would succeed, though pages were lost.
  bool drive_failed_ GUARDED_BY(mutex_) = false;
};

}  // namespace mtier::daemon
