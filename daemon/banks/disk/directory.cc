#include "daemon/banks/disk/directory.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <thread>

#include "common/clock.h"
#include "common/failure.h"
#include "common/mapping.h"
#include "common/random.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

namespace fs = std::filesystem;

// A daemon that was killed keeps its lock until the kernel has freed its files.
constexpr std::chrono::seconds kLockWait{1};
constexpr std::chrono::milliseconds kLockPause{10};
constexpr int kTemporaryDigits = 16;

// NFS, SMB in its three forms, Ceph, Lustre, GPFS and BeeGFS.
constexpr std::array<uint32_t, 8> kNetworkFileSystems = {
    0x6969, 0x517B, 0xFF534D42, 0xFE534D42, 0x00C36400, 0x0BD00BD0, 0x47504653, 0x19830326};

std::string TemporaryName() { return fmt::format("mtier-{:016x}.partial", RandomId()); }

bool IsTemporary(const std::string& name) {
  std::string pattern = "mtier-";
  for (int digit = 0; digit < kTemporaryDigits; ++digit) pattern += "[0123456789abcdef]";
  return fnmatch((pattern + ".partial").c_str(), name.c_str(), 0) == 0;
}

bool OnNetwork(const fs::path& path) {
  struct statfs system {};
  return statfs(path.c_str(), &system) == 0 &&
         std::ranges::count(kNetworkFileSystems, static_cast<uint32_t>(system.f_type)) > 0;
}

}  // namespace

Directory::Directory(Setting path, BankRole role)
    : setting_(std::move(path)), role_(role), path_(ReadDirectory(setting_)) {
  const fs::path nearest = NearestExisting();
  std::error_code error;
  if (!fs::is_directory(nearest, error)) {
    setting_.Reject(fmt::format("{} is not a directory. Give one", Quote(nearest.native())));
  }
  if (role_ == BankRole::kConfigured && nearest != path_ && nearest != path_.parent_path()) {
    setting_.Reject(fmt::format("there is no directory {}. Mount its drive, or create it",
                                Quote(path_.parent_path().native())));
  }
  if (faccessat(AT_FDCWD, nearest.c_str(), W_OK | X_OK, AT_EACCESS) != 0) {
    const int refusal = errno;
    const char* remedy =
        refusal == EROFS ? "Under systemd, add it to the unit's ReadWritePaths; else give another"
                         : "Give it a directory of its own";
    setting_.Reject(fmt::format("uid {} cannot write in {}: {}. {}", geteuid(),
                                Quote(nearest.native()), ErrnoText(refusal), remedy));
  }
  // A cluster's nodes would all choose the same directory in a shared home, unseen by the lock.
  if (role_ != BankRole::kConfigured && OnNetwork(nearest)) {
    setting_.Reject(fmt::format("{} is on a network file system. Set XDG_CACHE_HOME to a local one",
                                Quote(nearest.native())));
  }
}

Directory::~Directory() {
  // This fails, as it should, if the directory holds anything.
  if (role_ == BankRole::kDefault && locked_) rmdir(path_.c_str());
}

fs::path Directory::NearestExisting() const {
  fs::path nearest = path_;
  std::error_code error;
  while (!fs::exists(nearest, error) && nearest.has_relative_path()) {
    nearest = nearest.parent_path();
  }
  return nearest;
}

void Directory::RemoveIfCreated() const {
  if (created_ && locked_) rmdir(path_.c_str());
}

void Directory::Open() {
  created_ = NearestExisting() != path_;
  Create();
  directory_.Reset(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!directory_) FailErrno(errno, "open " + Quote(path()));
  if (role_ == BankRole::kTemporary || Lock()) return;
  setting_.Reject(fmt::format(
      "another mtierd, or another bank, is using {}. Stop it, or give each its own directory",
      Quote(path())));
}

void Directory::Create() const {
  fs::path made = NearestExisting();
  for (const fs::path& part : path_.lexically_relative(made)) {
    if (part == ".") continue;
    const Fd parent(open(made.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    made /= part;
    if (mkdir(made.c_str(), 0700) != 0 && errno != EEXIST) {
      const int error = errno;
      FailErrno(error, "create " + Quote(made.native()));
    }
    if (parent) fsync(parent.get());  // or a power cut could lose the path to a share
  }
}

bool Directory::Lock() {
  const Deadline give_up = Clock::now() + kLockWait;
  while (flock(directory_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (const int error = errno; error != EWOULDBLOCK) FailErrno(error, "lock " + Quote(path()));
    if (Clock::now() >= give_up) return false;
    std::this_thread::sleep_for(kLockPause);
  }
  for (const std::string& name : List()) {
    if (IsTemporary(name)) Unlink(name);
  }
  return locked_ = true;
}

void Directory::RequireRightToStore(const std::string& name) {
  const MutexLock lock(locking_);
  if (!locked_) {
    // Without O_TMPFILE, the files made so far have lost their names for good.
    if (Probe().tmpfile != 0 || !Lock()) {
      Fail(Code::kUnsupported,
           "cannot keep this share for the next run: another run is using {} for its shares. Wait "
           "for it to end, or give this run its own place, with --socket PATH or a bank "
           "kind=disk,path=DIRECTORY. A share that is only for this run can have keep=False",
           Quote(path()));
    }
    stored_by_others_ = List();
  }
  if (std::ranges::count(stored_by_others_, name) > 0) {
    Fail(Code::kAlreadyExists,
         "another run has stored a share of this name in {}, which this run cannot see. Choose "
         "another name, or start this run again",
         Quote(path()));
  }
}

Directory::Space Directory::space() const {
  struct statfs system {};
  if ((directory_ ? fstatfs(directory_.get(), &system)
                  : statfs(NearestExisting().c_str(), &system)) != 0) {
    return {};
  }
  const auto unit = static_cast<uint64_t>(system.f_frsize);
  // An overlay hides the type of its upper layer. Only tmpfs has pages for blocks, and no extents.
  const bool over_tmpfs = system.f_type == OVERLAYFS_SUPER_MAGIC && unit == MachinePageBytes() &&
                          feature_errors().value_or(FeatureErrors()).extent_map == EOPNOTSUPP;
  return {system.f_blocks * unit, system.f_bavail * unit,
          system.f_type == TMPFS_MAGIC || over_tmpfs};
}

FeatureErrors Directory::Probe() {
  if (const std::optional<FeatureErrors> known = feature_errors()) return *known;
  const bool unnamed = Fd(openat(directory_.get(), ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600)) ||
                       errno == ENOSPC || errno == EDQUOT || errno == EMFILE || errno == ENFILE;
  const int tmpfile = unnamed ? 0 : errno;
  const NewFile trial = CreateFile(unnamed);
  FeatureErrors found;
  try {
    found = ProbeFeatures(trial.file);
  } catch (...) {
    if (!trial.name.empty()) Unlink(trial.name);
    throw;
  }
  if (!trial.name.empty()) Unlink(trial.name);
  found.tmpfile = tmpfile;
  const MutexLock lock(mutex_);
  return feature_errors_.emplace(found);
}

std::optional<FeatureErrors> Directory::feature_errors() const {
  const MutexLock lock(mutex_);
  return feature_errors_;
}

Directory::NewFile Directory::CreateFile() { return CreateFile(Probe().tmpfile == 0); }

Directory::NewFile Directory::CreateFile(bool unnamed) const {
  // A file that has lost its last name cannot be given another, so one that may become a share
  // keeps its name.
  NewFile made{.name = unnamed ? "" : TemporaryName()};
  const Fd writable(openat(directory_.get(), unnamed ? "." : made.name.c_str(),
                           (unnamed ? O_TMPFILE : O_CREAT | O_EXCL) | O_RDWR | O_CLOEXEC, 0600));
  // The daemon's own descriptor must not count as a writer's.
  if (writable) made.file = Reopen(writable, O_RDONLY);
  const int error = errno;
  if (writable && !unnamed && (!made.file || !locked_)) Unlink(std::exchange(made.name, ""));
  if (made.file) return made;
  if (struct stat status{}; fstat(directory_.get(), &status) == 0 && status.st_nlink == 0) {
    Fail(Code::kInternal, "the directory {} has been removed. Restart mtierd", Quote(path()));
  }
  FailErrno(error, "make a file in " + Quote(path()));
}

std::string Directory::Link(const Fd& file) const {
  std::string name = TemporaryName();
  const std::string source = ProcPath(file);
  if (linkat(AT_FDCWD, source.c_str(), directory_.get(), name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    const int error = errno;
    FailErrno(error, "name a file in " + Quote(path()));
  }
  return name;
}

std::string Directory::AddTemporaryName(const std::string& name) const {
  const std::string added = TemporaryName();
  return linkat(directory_.get(), name.c_str(), directory_.get(), added.c_str(), 0) == 0 ? added
                                                                                         : "";
}

int Directory::Rename(const std::string& from, const std::string& to) const {
  return renameat(directory_.get(), from.c_str(), directory_.get(), to.c_str()) == 0 ? 0 : errno;
}

void Directory::Install(const std::string& from, const std::string& to) const {
  // A file that has lost its last name could not be put back.
  const std::string earlier = AddTemporaryName(to);
  if (const int error = Rename(from, to)) {
    if (!earlier.empty()) Unlink(earlier);
    FailErrno(error, "name a file in " + Quote(path()));
  }
  try {
    Sync();
  } catch (const Failure&) {
    if (earlier.empty() || Rename(earlier, to) != 0) Unlink(to);
    fsync(directory_.get());  // in case the drive has recovered
    throw;
  }
  if (!earlier.empty()) Unlink(earlier);
}

int Directory::Unlink(const std::string& name) const {
  return unlinkat(directory_.get(), name.c_str(), 0) == 0 ? 0 : errno;
}

void Directory::Sync() const {
  // EINVAL is from a file system that has nothing to write for a directory.
  if (const int error = fsync(directory_.get()) == 0 ? 0 : errno; error != 0 && error != EINVAL) {
    Fail(Code::kDataLoss, "cannot sync {}: {}. See dmesg for the state of the drive", Quote(path()),
         ErrnoText(error));
  }
}

std::vector<std::string> Directory::List() const {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator next(path_, error), end; next != end; next.increment(error)) {
    names.push_back(next->path().filename());
  }
  if (error) FailErrno(error.value(), "list " + Quote(path()));
  return names;
}

Fd Directory::Find(const std::string& name) const {
  Fd file(openat(directory_.get(), name.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  if (const int error = errno; !file && error != ENOENT) FailErrno(error, "open a share's file");
  return file;
}

bool Directory::IsNameOf(const std::string& name, const Fd& file) const {
  struct stat named {};
  struct stat held {};
  if (fstatat(directory_.get(), name.c_str(), &named, AT_SYMLINK_NOFOLLOW) != 0 ||
      fstat(file.get(), &held) != 0) {
    if (errno != ENOENT) FailErrno(errno, "look at a share's file");
    return false;
  }
  return named.st_dev == held.st_dev && named.st_ino == held.st_ino;
}

bool Directory::Trusts(uint32_t owner) const {
  struct stat status {};
  return owner == geteuid() || (fstat(directory_.get(), &status) == 0 && owner == status.st_uid);
}

}  // namespace mtier::daemon
