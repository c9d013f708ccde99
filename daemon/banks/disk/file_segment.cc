#include "daemon/banks/disk/file_segment.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <thread>

#include "common/clock.h"
#include "common/failure.h"
#include "common/text.h"
#include "daemon/banks/disk/share_file.h"
#include "daemon/banks/memory_budget.h"

namespace mtier::daemon {
namespace {

constexpr std::chrono::seconds kWriterWait{1};
constexpr std::chrono::milliseconds kWriterPause{5};

}  // namespace

// It delegates, so that the destructor runs if Allocate throws.
FileSegment::FileSegment(Directory& directory, uint64_t size) : FileSegment(directory) {
  Directory::NewFile made = directory.CreateFile();
  size_ = size;
  temporary_name_ = std::move(made.name);
  const auto allocate = [&](uint64_t offset, uint64_t length) {
    Allocate(made.file, offset, length, directory.Probe());
  };
  if (directory.space().in_memory) {
    MemoryBudget::OfMachine().Fault(size, std::nullopt, allocate);
  } else {
    allocate(0, size);
  }
  file_ = std::move(made.file);
}

FileSegment::~FileSegment() {
  if (!temporary_name_.empty()) directory_.Unlink(temporary_name_);
}

Fd FileSegment::Open(int flags) const {
  const Fd found = file_ ? Fd() : directory_.Find(stored_name_);
  if (!file_ && !found) {
    Fail(Code::kDataLoss, "the share's file, {}, has been removed. Publish it again, with replace",
         Printable(directory_.PathOf(stored_name_)));
  }
  Fd opened = Reopen(file_ ? file_ : found, flags);
  if (!opened) FailErrno(errno, "open a segment's file");
  return opened;
}

// Another version's bytes would pass their own checksums, and be read by this one's manifest.
void FileSegment::RequireSameVersion() const {
  const Fd file = Open(O_RDONLY | O_NONBLOCK);
  try {
    if (ReadChecksum(file) != checksum_) Fail(Code::kDataLoss, "it has been changed");
  } catch (const Failure& failure) {
    Fail(Code::kDataLoss, "cannot use the share's file, {}: {}. Publish it again, with replace",
         Printable(directory_.PathOf(stored_name_)), failure.what());
  }
}

Handle FileSegment::Export(v1::HandleType) const {
  // A file system too full to be tried still serves its shares.
  const std::optional<FeatureErrors> errors = directory_.feature_errors();
  const int direct = errors && errors->direct == 0 ? O_DIRECT : 0;
  const MutexLock lock(mutex_);
  if (!stored_name_.empty()) RequireSameVersion();
  return {.descriptor = ForHolder(Open((sealed_ ? O_RDONLY : O_RDWR) | direct))};
}

bool FileSegment::HasHolder() const {
  // Over NFS only a writer can take this lock.
  const Fd writable = Reopen(file_, O_RDWR | O_NONBLOCK);
  return IsHeld(writable ? writable : file_);
}

bool FileSegment::HasWriter() const {
  if (directory_.Probe().leases != 0) return HasHolder();
  const int error = TryReadLease(file_);
  if (error != 0 && error != EAGAIN) FailErrno(error, "seal the segment");
  return error == EAGAIN;
}

bool FileSegment::InUse() const {
  const MutexLock lock(mutex_);
  return file_ && HasHolder();
}

void FileSegment::Seal() {
  const MutexLock lock(mutex_);
  // A child that the publisher has just forked has it open for a moment more.
  for (const Deadline give_up = Clock::now() + kWriterWait; !sealed_ && HasWriter();) {
    if (Clock::now() >= give_up) {
      Fail(Code::kUnsupported,
           "cannot seal the segment: its file is still open for writing. Close it, in forked "
           "children too, and publish again");
    }
    std::this_thread::sleep_for(kWriterPause);
  }
  sealed_ = true;
}

void FileSegment::Store(const ShareRecord& record) {
  const MutexLock lock(mutex_);
  if (drive_failed_) {
    Fail(Code::kDataLoss, "the drive failed as this lease was published. Publish a new one");
  }
  std::string name = ShareFileName(record.uid, record.name);
  directory_.RequireRightToStore(name);
  try {
    // The name comes first, since btrfs skips the fsync of a file that has none.
    if (temporary_name_.empty()) temporary_name_ = directory_.Link(file_);
    checksum_ = WriteRecord(Open(O_WRONLY), size_, record);
    directory_.Install(temporary_name_, name);
  } catch (const Failure& failure) {
    drive_failed_ = failure.code() == Code::kDataLoss;
    throw;
  }
  temporary_name_.clear();
  stored_name_ = std::move(name);
  file_.Reset();
}

void FileSegment::Pin() {
  const MutexLock lock(mutex_);
  if (!file_) file_ = directory_.Find(stored_name_);
}

void FileSegment::Unstore() {
  const MutexLock lock(mutex_);
  if (stored_name_.empty() || !file_) return;
  if (directory_.IsNameOf(stored_name_, file_)) {
    if (const int error = directory_.Unlink(stored_name_)) {
      FailErrno(error, "remove " + Printable(directory_.PathOf(stored_name_)));
    }
  }
  const MutexUnlock unlock(mutex_);
  directory_.Sync();
}

}  // namespace mtier::daemon
