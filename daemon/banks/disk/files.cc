#include "daemon/banks/disk/files.h"

#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <vector>

#include "common/checksums.h"
#include "common/failure.h"
#include "common/file_io.h"
#include "common/sizes.h"

namespace mtier::daemon {
namespace {

constexpr uint64_t kZerosAtOnce = 4 * kMiB;

struct alignas(kPageBytes) Page {
  std::byte bytes[kPageBytes];
};

// A file system that is full for now has not refused anything.
int FeatureError(bool worked) { return worked || errno == ENOSPC || errno == EDQUOT ? 0 : errno; }

int Fallocate(const Fd& file, uint64_t offset, uint64_t length) {
  return TEMP_FAILURE_RETRY(
      fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(length)));
}

}  // namespace

FeatureErrors ProbeFeatures(const Fd& file) {
  FeatureErrors errors{.leases = TryReadLease(file)};
  const Fd plain = Reopen(file, O_RDWR);
  if (!plain) FailErrno(errno, "open a file through /proc/self/fd");
  errors.fallocate = FeatureError(Fallocate(plain, 0, kPageBytes) == 0);
  fiemap extents{.fm_length = kPageBytes};
  errors.extent_map = FeatureError(ioctl(plain.get(), FS_IOC_FIEMAP, &extents) == 0);
  // Some file systems take the flag, and then refuse the write.
  const Page page{};
  const Fd direct = Reopen(file, O_RDWR | O_DIRECT);
  errors.direct = FeatureError(direct && pwrite(direct.get(), &page, sizeof page, 0) >= 0);
  return errors;
}

void Allocate(const Fd& file, uint64_t offset, uint64_t length, const FeatureErrors& errors) {
  const uint64_t size = offset + length;
  const Fd writable = Reopen(file, O_RDWR | (errors.direct == 0 ? O_DIRECT : 0));
  if (!writable) FailErrno(errno, "open a segment's file");
  const int result = errors.fallocate == 0 ? Fallocate(writable, offset, length)
                                           : ftruncate(writable.get(), static_cast<off_t>(size));
  if (result != 0 && errno == EFBIG) {
    Fail(Code::kOutOfMemory, "a file of {} is more than its file system, or ulimit -f, allows",
         FormatSize(size));
  }
  if (result != 0) FailErrno(errno, "allocate a segment's file");
  if (errors.fallocate == 0) return;

  const std::vector<Page> pages(std::min(length, kZerosAtOnce) / kPageBytes);
  const std::span<const std::byte> zeros = std::as_bytes(std::span(pages));
  const FileIo io(writable.get());
  for (; offset < size; offset += zeros.size()) {
    io.WriteAt(offset, zeros.first(std::min<uint64_t>(zeros.size(), size - offset)));
  }
}

int TryReadLease(const Fd& file) {
  // A writer that comes during the lease raises a signal. SIGIO would end the daemon.
  if (fcntl(file.get(), F_SETSIG, SIGURG) != 0 || fcntl(file.get(), F_SETLEASE, F_RDLCK) != 0) {
    return errno;
  }
  fcntl(file.get(), F_SETLEASE, F_UNLCK);
  return 0;
}

}  // namespace mtier::daemon
