#include "client/ctl/output_file.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/xattr.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <vector>

#include "common/failure.h"
#include "common/random.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kFlushBytes = 32 * kMiB;
constexpr const char* kAcl = "system.posix_acl_access";

std::atomic<int> temporary_directory;
std::atomic<const char*> temporary_name;

void RemoveTemporaryAndExit(int signal) {
  if (const char* name = temporary_name) unlinkat(temporary_directory, name, 0);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

TemporaryName::TemporaryName(int directory) : directory_(directory) {
  name_ = fmt::format(".mtierctl-{:016x}", RandomId());
  temporary_directory = directory_;
  temporary_name = name_.c_str();
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
    if (std::signal(signal, RemoveTemporaryAndExit) == SIG_IGN)
      std::signal(signal, SIG_IGN);  // nohup
  }
}

TemporaryName::~TemporaryName() {
  unlinkat(directory_, name_.c_str(), 0);
  temporary_name = nullptr;
}

OutputFile::OutputFile(std::string path, uint64_t size) : path_(std::move(path)), size_(size) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that ulimit -f is an error with a reason
  const std::optional<struct stat> old = StatTarget();
  // A rename would get past a file's write protection.
  if (old && faccessat(AT_FDCWD, path_.c_str(), W_OK, AT_EACCESS) != 0) FailWriting(errno);
  std::error_code error;
  const fs::path target = old ? fs::canonical(path_, error) : fs::path(".") / path_;
  if (error) FailWriting(error.value());
  name_ = target.filename();
  directory_.Reset(open(target.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!directory_) FailWriting(errno);
  Create(old ? 0600 : 0666);
  if (old) CopyPermissions(*old);
  if (size > 0 && fallocate(fd_.get(), 0, 0, static_cast<off_t>(size)) != 0) {
    if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG) FailWriting(errno);
  }
}

void OutputFile::Write(uint64_t offset, std::span<const std::byte> bytes) {
  unflushed_ += bytes.size();
  while (!bytes.empty()) {
    const ssize_t put = pwrite(fd_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) FailWriting(put == 0 ? ENOSPC : errno);
    bytes = bytes.subspan(put);
    offset += put;
  }
  if (unflushed_ < kFlushBytes) return;
  // The disk then writes while the copy goes on, so Commit has little to wait for.
  sync_file_range(fd_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
  unflushed_ = 0;
}

void OutputFile::Commit() {
  if (fsync(fd_.get()) != 0) FailWriting(errno);
  StatTarget();  // something else may have taken the name during the copy
  MoveToTarget();
  // A directory that may be written but not read cannot be flushed by itself.
  const Fd readable(openat(directory_.get(), ".", O_RDONLY | O_CLOEXEC));
  const int result = readable ? fsync(readable.get()) : syncfs(fd_.get());
  if (const int error = errno; result != 0 && error != EINVAL) {
    FailErrno(error, fmt::format("flush the directory of {}, which was written", Quote(path_)));
  }
}

std::optional<struct stat> OutputFile::StatTarget() const {
  struct stat status {};
  if (stat(path_.c_str(), &status) != 0) {
    if (errno != ENOENT) FailWriting(errno);
    if (lstat(path_.c_str(), &status) != 0) return std::nullopt;
    Fail(Code::kInvalidArgument,
         "cannot write {}: it is a symbolic link to nothing. Remove it, or name its target",
         Quote(path_));
  }
  if (S_ISREG(status.st_mode)) return status;
  Fail(Code::kInvalidArgument, "cannot write {}: it is not a regular file. Name a file{}",
       Quote(path_), S_ISDIR(status.st_mode) ? " in it" : "");
}

// A file with no name leaves nothing behind even after SIGKILL. NFS has none, and naming one
// takes /proc.
void OutputFile::Create(mode_t mode) {
  fd_.Reset(openat(directory_.get(), ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (fd_ && access(ProcPath(fd_).c_str(), F_OK) == 0) return;
  const char* name = temporary_.emplace(directory_.get()).c_str();
  fd_.Reset();
  fd_.Reset(openat(directory_.get(), name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
  if (!fd_) FailWriting(errno);
}

// Copies as much as this user and this file system allow. It never lets more users in.
void OutputFile::CopyPermissions(const struct stat& old) {
  const bool same_group = fchown(fd_.get(), old.st_uid, old.st_gid) == 0 ||
                          fchown(fd_.get(), static_cast<uid_t>(-1), old.st_gid) == 0;
  std::vector<char> acl(XATTR_SIZE_MAX);
  const ssize_t length = getxattr(path_.c_str(), kAcl, acl.data(), acl.size());
  fremovexattr(fd_.get(), kAcl);  // the directory's default
  const bool same_access =
      same_group && (length <= 0 || fsetxattr(fd_.get(), kAcl, acl.data(), length, 0) == 0);
  fchmod(fd_.get(), old.st_mode & (same_access ? 0777 : 0707));
}

void OutputFile::MoveToTarget() {
  if (!temporary_) {
    const std::string unnamed = ProcPath(fd_);
    const auto link_as = [&](const char* name) {
      return linkat(AT_FDCWD, unnamed.c_str(), directory_.get(), name, AT_SYMLINK_FOLLOW) == 0;
    };
    if (link_as(name_.c_str())) return;
    // Only a rename can replace.
    if (errno != EEXIST || !link_as(temporary_.emplace(directory_.get()).c_str())) {
      FailWriting(errno);
    }
  }
  if (renameat(directory_.get(), temporary_->c_str(), directory_.get(), name_.c_str()) != 0) {
    FailWriting(errno);
  }
  temporary_.reset();
}

void OutputFile::FailWriting(int error) const {
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    Fail(Code::kOutOfMemory,
         "cannot write {} to {}: {}. Nothing was changed. {}, or pull elsewhere", FormatSize(size_),
         Quote(path_), ErrnoText(error), error == EFBIG ? "Check ulimit -f" : "Make room");
  }
  FailErrno(error, "write " + Quote(path_));
}

}  // namespace mtier::ctl
