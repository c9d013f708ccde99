// Who still has a memfd or a file. Each holder gets a description of its own, with a shared lock.
// The kernel drops that lock with the last descriptor or mapping made from it, in whatever process.
#pragma once

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

#include "common/failure.h"
#include "common/fd.h"

namespace mtier::daemon {

/// A description of its own for an open file, named or not. Empty, with errno set, on failure.
inline Fd Reopen(const Fd& file, int flags) {
  return Fd(open(ProcPath(file).c_str(), flags | O_CLOEXEC));
}

/// Takes what Reopen has just returned.
inline Fd ForHolder(Fd reopened) {
  if (!reopened) FailErrno(errno, "export a segment");
  flock(reopened.get(), LOCK_SH | LOCK_NB);
  return reopened;
}

inline bool IsHeld(const Fd& file) {
  const bool held = flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  flock(file.get(), LOCK_UN);
  return held;
}

}  // namespace mtier::daemon
