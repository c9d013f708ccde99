#include "common/file_io.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/checksums.h"
#include "common/failure.h"

namespace mtier {
namespace {

[[noreturn]] void FailIo(int error, const char* verb) {
  if (error == ENOSPC || error == EDQUOT) {
    Fail(Code::kOutOfMemory,
         "cannot {} a disk bank: {}. Its file system is full, and does not keep the room that was "
         "set aside. Free some",
         verb, ErrnoText(error));
  }
  if (error == EFBIG) {
    Fail(Code::kOutOfMemory, "cannot {} a disk bank: {}. Raise this process's limit: ulimit -f",
         verb, ErrnoText(error));
  }
  Fail(Code::kDataLoss, "cannot {} a disk bank: {}. See dmesg for the state of the drive", verb,
       ErrnoText(error));
}

}  // namespace

FileIo::FileIo(int fd) : fd_(fd), direct_((fcntl(fd, F_GETFL) & O_DIRECT) != 0) {
  if (!direct_) posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);  // what is read ahead would stay
}

void FileIo::ReadAt(uint64_t offset, std::span<std::byte> to) const {
  size_t done = 0;
  while (done < to.size()) {
    const ssize_t got =
        pread(fd_, to.data() + done, to.size() - done, static_cast<off_t>(offset + done));
    if (got < 0 && errno != EINTR) FailIo(errno, "read");
    if (got < 0) continue;
    done += got;
    if (got == 0 || (direct_ && done % kPageBytes != 0)) break;
  }
  std::ranges::fill(to.subspan(done), std::byte{0});
  Evict(offset, to.size());
}

void FileIo::WriteAt(uint64_t offset, std::span<const std::byte> from) const {
  for (size_t done = 0; done < from.size();) {
    const ssize_t put =
        pwrite(fd_, from.data() + done, from.size() - done, static_cast<off_t>(offset + done));
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) FailIo(put < 0 ? errno : EIO, "write to");
    done += put;
  }
  constexpr unsigned kWriteAndWait =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  // Where the call itself is refused, the kernel writes the pages in its own time.
  if (!direct_ &&
      sync_file_range(fd_, static_cast<off_t>(offset), std::ssize(from), kWriteAndWait) != 0 &&
      (errno == EIO || errno == ENOSPC)) {
    FailIo(errno, "write to");
  }
  Evict(offset, from.size());
}

void FileIo::Evict(uint64_t offset, uint64_t length) const {
  if (direct_) return;
  posix_fadvise(fd_, static_cast<off_t>(offset), static_cast<off_t>(length), POSIX_FADV_DONTNEED);
}

}  // namespace mtier
