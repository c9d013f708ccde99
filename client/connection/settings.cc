#include "client/connection/settings.h"

#include <algorithm>
#include <charconv>
#include <climits>
#include <cmath>
#include <filesystem>

#include "common/failure.h"
#include "common/places.h"
#include "common/protocol.h"
#include "common/slurm.h"
#include "common/text.h"

namespace mtier::client {
namespace {

// Longer than the daemon lets a lease wait, so that its refusal arrives instead of a time-out.
constexpr uint64_t kDefaultTimeoutMs = 30'000;
constexpr uint64_t kMaxTimeoutSeconds = 86'400;

uint64_t TimeoutFromEnvironment() {
  const std::string variable = Environment("MTIER_TIMEOUT");
  const std::string_view text = Trim(variable);
  if (text.empty()) return kDefaultTimeoutMs;
  double seconds = 0;
  const bool whole = std::from_chars(text.begin(), text.end(), seconds).ptr == text.end();
  const bool in_range = seconds > 0 && seconds <= kMaxTimeoutSeconds;  // which NaN is not
  if (!whole || !in_range) {
    Fail(Code::kInvalidArgument, "MTIER_TIMEOUT is {}. Give seconds, above 0 and up to {}",
         Quote(text), kMaxTimeoutSeconds);
  }
  return static_cast<uint64_t>(std::ceil(seconds * 1000));
}

std::string JobFromEnvironment() {
  const std::string label = Environment("MTIER_JOB");
  return label.empty() ? SlurmJob() : label;
}

std::vector<std::string> Sockets(const char* given) {
  const std::string named = given != nullptr ? given : Environment("MTIER_SOCKET");
  if (named.size() >= PATH_MAX || (given != nullptr && named.empty())) {
    Fail(Code::kInvalidArgument, "{} cannot be a socket's path. Give 1 to {} bytes", Quote(named),
         PATH_MAX - 1);
  }
  return SocketPaths(named);
}

}  // namespace

Settings ReadSettings(const char* socket, const char* job, uint64_t timeout_ms, bool observer) {
  if (timeout_ms == 0) timeout_ms = TimeoutFromEnvironment();
  return {.sockets = Sockets(socket),
          .job = job != nullptr ? job : JobFromEnvironment(),
          .timeout = std::chrono::milliseconds(std::min(timeout_ms, kMaxTimeoutSeconds * 1000)),
          .observer = observer};
}

}  // namespace mtier::client
