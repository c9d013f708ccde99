#pragma once

#include <filesystem>
#include <string>

#include "common/fd.h"

namespace mtier::ctl {

/// A private daemon that a job's processes on this node share. The first to join starts it, and it
/// ends when the last has gone, however that ends.
class JobDaemon {
 public:
  JobDaemon();
  JobDaemon(const JobDaemon&) = delete;
  JobDaemon& operator=(const JobDaemon&) = delete;
  ~JobDaemon();

  /// Returns its socket, once it is ready.
  std::string Join();

 private:
  std::string StartKeeper() const;
  [[noreturn]] void RunKeeper(const Fd& ready) const;

  const std::filesystem::path directory_;
  Fd membership_;
};

/// Whether a daemon answers there. An empty `socket` means the default ones. Any other failure
/// than finding none, such as being denied, is thrown.
bool DaemonAnswers(const std::string& socket);

}  // namespace mtier::ctl
