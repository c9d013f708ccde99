// One file of a disk bank. While it has no lasting name, a descriptor keeps it in being. Once it is
// stored, its name does, so that thousands of shares cost no descriptors.
#pragma once

#include <mutex>
#include <string>

#include "daemon/banks/bank.h"
#include "daemon/banks/disk/directory.h"

namespace mtier::daemon {

class FileSegment final : public Segment {
 public:
  /// Makes a file, with all its blocks.
  static std::unique_ptr<FileSegment> Create(Directory& directory, uint64_t size);
  /// Stands for a share's file that is there already, whose record has `checksum`.
  static std::unique_ptr<FileSegment> Adopt(Directory& directory, std::string name,
                                            uint64_t checksum);

  explicit FileSegment(Directory& directory) : directory_(directory) {}
  ~FileSegment() override;

  Handle Export(v1::HandleType type) const override;
  void Seal() override;
  bool InUse() const override;

  void Store(const ShareRecord& record) override;
  void Pin() override;
  void Unstore() override;

 private:
  // These are entered with the lock held.
  Fd Open(int flags) const;
  void RequireSameVersion() const;
  bool HasHolder() const;
  bool HasWriter() const;

  Directory& directory_;
  uint64_t size_ = 0;  // of one that was created
  mutable std::mutex mutex_;
  Fd file_;
  std::string temporary_name_;
  std::string stored_name_;
  uint64_t checksum_ = 0;  // of the stored record
  bool sealed_ = false;
  bool drive_failed_ = false;  // a second fsync would succeed, though pages were lost
};

}  // namespace mtier::daemon
