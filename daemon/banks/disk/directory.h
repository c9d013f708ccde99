// A disk bank's directory. It may hold other files too, so only two forms of name are ever touched:
// those of shares, and temporary ones, which only a crash leaves behind.
//
// Only the daemon that holds the directory's lock names files there. Temporary daemons, which have
// one directory between them, take the lock only when there is a share to serve or to store.
#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/fd.h"
#include "common/mutex.h"
#include "daemon/banks/disk/files.h"
#include "daemon/config/config.h"

namespace mtier::daemon {

/// Thread-safe once it is open. Failures are thrown.
class Directory {
 public:
  struct Space {
    uint64_t total = 0;
    uint64_t free = 0;
    bool in_memory = false;
  };

  /// An empty file, open for reading.
  struct NewFile {
    Fd file;
    std::string name;  // temporary, and only where the file system lacks O_TMPFILE
  };

  /// Checks that `path` could be used, and changes nothing.
  Directory(Setting path, BankRole role);
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;
  ~Directory();

  /// Makes the directory if need be. Unless the role is temporary, it must also get the lock.
  void Open();
  /// Removes the directory if Open made it, and it is still empty.
  void RemoveIfCreated() const;
  /// Waits briefly for the lock, and then removes what a crash left. False if another has it.
  bool Lock();
  bool locked() const { return locked_; }
  /// Throws unless this daemon may store a share's file under `name`.
  void RequireRightToStore(const std::string& name);

  const std::string& path() const { return path_.native(); }
  std::string PathOf(const std::string& name) const { return path_ / name; }
  /// Of its file system, now. All zeros if that cannot be told.
  Space space() const;

  /// Tries the file system, unless that has been done. It fails on one that is too full.
  FeatureErrors Probe();
  std::optional<FeatureErrors> feature_errors() const;

  NewFile CreateFile();
  /// Gives a file from CreateFile a temporary name, which is returned.
  std::string Link(const Fd& file) const;
  /// Renames a file, durably. If the drive fails at that, the file loses both names, and `to`
  /// goes back to the file that had it.
  void Install(const std::string& from, const std::string& to) const;
  /// Returns 0 or an errno.
  int Unlink(const std::string& name) const;
  /// Makes the names as they now are survive a power cut.
  void Sync() const;

  std::vector<std::string> List() const;
  /// An O_PATH descriptor, which keeps a file alive. Empty if there is none of that name.
  Fd Find(const std::string& name) const;
  bool IsNameOf(const std::string& name, const Fd& file) const;
  /// Whether a file is the daemon's own, or was put there by the directory's owner.
  bool Trusts(uint32_t owner) const;

 private:
  /// The directory, or its nearest ancestor while it does not exist.
  std::filesystem::path NearestExisting() const;
  void Create() const;
  NewFile CreateFile(bool unnamed) const;
  /// Returns a second, temporary name for a file, or "" if there is none or it cannot have one.
  std::string AddTemporaryName(const std::string& name) const;
  /// Returns 0 or an errno.
  int Rename(const std::string& from, const std::string& to) const;

  Setting setting_;
  BankRole role_;
  std::filesystem::path path_;
  Fd directory_;
  bool created_ = false;
  std::atomic<bool> locked_ = false;
  Mutex locking_;
  /// What other daemons had stored when this one got the lock, if that was after it started.
  std::vector<std::string> stored_by_others_ GUARDED_BY(locking_);
  mutable Mutex mutex_;
  std::optional<FeatureErrors> feature_errors_ GUARDED_BY(mutex_);
};

}  // namespace mtier::daemon
