#include "common/failure.h"

#include <sys/resource.h>

#include <cerrno>
#include <system_error>

namespace mtier {

Code CodeFromWire(unsigned status) {
  constexpr unsigned kCancelled = 1;
  constexpr unsigned kUnimplemented = 12;
  constexpr unsigned kUnauthenticated = 16;
  if (status == kCancelled) return Code::kUnavailable;
  if (status == kUnimplemented) return Code::kUnsupported;
  if (status == kUnauthenticated) return Code::kPermission;
  const bool same_value = (status >= 3 && status <= 10) || (status >= 13 && status <= 15);
  return same_value ? static_cast<Code>(status) : Code::kInternal;
}

std::string ErrnoText(int error) { return std::generic_category().message(error); }

void FailErrno(int error, std::string_view action) {
  if (error == EMFILE) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    Fail(Code::kOutOfMemory,
         "cannot {}: the process ({}) is at its limit of {} open files (RLIMIT_NOFILE). "
         "Raise it with ulimit -n, or LimitNOFILE in a systemd unit",
         action, program_invocation_short_name, limit.rlim_cur);
  }
  Code code = Code::kInternal;
  if (error == ENOMEM || error == ENOSPC || error == EDQUOT || error == ENFILE) {
    code = Code::kOutOfMemory;
  }
  if (error == EACCES || error == EPERM || error == EROFS) code = Code::kPermission;
  Fail(code, "cannot {}: {}", action, ErrnoText(error));
}

}  // namespace mtier
