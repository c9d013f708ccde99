#include "client/ctl/private_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "common/cgroups.h"
#include "common/failure.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

std::string HashOf(std::string_view text) {
  return fmt::format("{:016x}", std::hash<std::string_view>()(text));
}

// Nodes may share a temporary directory, and not see each other's locks.
std::string OwnPrefix() {
  const std::string host = HashOf(ReadText("/proc/sys/kernel/hostname"));
  return fmt::format("mtier-{}-{:.8}", geteuid(), host);
}

Fd OpenDirectory(const std::filesystem::path& path) {
  return Fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

bool IsPrivate(const Fd& directory) {
  struct stat status {};
  return directory && fstat(directory.get(), &status) == 0 && status.st_uid == geteuid() &&
         (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

bool IsStillAt(const Fd& directory, const std::filesystem::path& path) {
  std::error_code gone;
  return std::filesystem::equivalent(ProcPath(directory), path, gone);
}

void RemoveAbandoned(const std::filesystem::path& parent) {
  const std::string prefix = OwnPrefix();
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(parent, unreadable)) {
    if (!entry.path().filename().native().starts_with(prefix)) continue;
    const Fd directory = OpenDirectory(entry.path());
    if (IsPrivate(directory)) RemoveIfUnused(directory, entry.path(), LOCK_EX | LOCK_NB);
  }
}

}  // namespace

std::filesystem::path PrivateDirectoryPath(std::string_view key) {
  return std::filesystem::absolute(std::filesystem::temp_directory_path()) /
         (OwnPrefix() + HashOf(key));
}

Fd HoldPrivateDirectory(const std::filesystem::path& path) {
  RemoveAbandoned(path.parent_path());
  while (true) {  // until it is locked, another process may remove it
    if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
      FailErrno(errno, "create " + Quote(path.native()));
    }
    Fd directory = OpenDirectory(path);
    if (!directory && errno == ENOENT) continue;
    if (!IsPrivate(directory)) {
      Fail(Code::kPermission,
           "{} is not a directory that only you can use. Remove it, or set TMPDIR to another place",
           Quote(path.native()));
    }
    if (flock(directory.get(), LOCK_SH) != 0) FailErrno(errno, "lock " + Quote(path.native()));
    if (IsStillAt(directory, path)) return directory;
  }
}

bool RemoveIfUnused(const Fd& directory, const std::filesystem::path& path, int lock) {
  if (flock(directory.get(), lock) != 0) return false;
  std::error_code ignored;
  if (IsStillAt(directory, path)) std::filesystem::remove_all(path, ignored);
  return true;
}

}  // namespace mtier::ctl
