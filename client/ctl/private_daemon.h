#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "client/ctl/verbs.h"
#include "common/fd.h"

namespace mtier::ctl {

/// Ends with this process, however that ends. It has a session of its own, so that Ctrl-C reaches
/// only the command, which may still want its tensors. Its parent is a cleaner process, which
/// removes the socket's temporary directory even if this one is killed.
class PrivateDaemon {
 public:
  PrivateDaemon() = default;
  PrivateDaemon(const PrivateDaemon&) = delete;
  PrivateDaemon& operator=(const PrivateDaemon&) = delete;
  ~PrivateDaemon();

  /// Returns its socket, once it is ready.
  std::string Start(const Arguments& args);

 private:
  [[noreturn]] void RunCleaner(const std::vector<std::string>& daemon_command);
  void RemoveDirectory() const;

  std::string directory_;
  Fd hold_;
  Fd supervisor_;
  pid_t cleaner_ = 0;
};

}  // namespace mtier::ctl
