// The one exception that mtier's own code throws. It becomes a gRPC status at the daemon's edge
// and an mtier_status at libmtier's.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace mtier {

/// The values are gRPC's status codes, so they cross the wire as they are.
enum class Code {
  kInvalidArgument = 3,
  kTimeout = 4,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermission = 7,
  kOutOfMemory = 8,
  kUnsupported = 9,
  /// Ask again: an agent is out of reach, and may yet come back. Callers of the C ABI never see it.
  kNotYet = 10,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
};

/// The nearest Code to a gRPC status code.
Code CodeFromWire(unsigned status);

/// Its message says what was asked, what is there, and what to do.
class Failure : public std::runtime_error {
 public:
  Failure(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

template <typename... Args>
[[noreturn]] void Fail(Code code, fmt::format_string<Args...> format, Args&&... args) {
  throw Failure(code, fmt::format(format, std::forward<Args>(args)...));
}

/// Throws "cannot <action>: <reason>" for an errno value, naming the limit if one was hit.
[[noreturn]] void FailErrno(int error, std::string_view action);

std::string ErrnoText(int error);

}  // namespace mtier
