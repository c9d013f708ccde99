#include "client/connection/path_chooser.h"

#include <cstdio>

#include "common/text.h"

namespace mtier::client {
namespace {

// For a first connection, where a very short grace period would fail it on a busy machine.
constexpr std::chrono::milliseconds kLeastPatience(5000);

// How long a path may fail before it is given up.
std::chrono::milliseconds Patience(Path path, bool has_worked, std::chrono::milliseconds grace) {
  if (path == Path::kUcx) return has_worked ? std::max(grace, kLeastPatience) : kLeastPatience;
  return has_worked ? 2 * wire::TimeoutForGrace(grace) : std::chrono::milliseconds::zero();
}

}  // namespace

Path PathChooser::For(const v1::Ticket& ticket) const {
  if (ticket.transport() != v1::TRANSPORT_UCX) return Path::kTcp;
  if (!ticket.may_fall_back()) return Path::kUcx;
  return fallback_.empty() ? Path::kRdma : Path::kTcp;
}

void PathChooser::NoteFailure(Path path, const Failure& failure, Deadline began,
                              std::chrono::milliseconds grace) {
  Record& record = records_[path];
  const Deadline now = Clock::now();
  if (!record.first_failure) record.first_failure = {began, now};
  const bool may_pass = failure.code() == Code::kUnavailable;
  // Tries that were under way together may all have met one cut of the whole network.
  if (may_pass && record.has_worked && began < record.first_failure->ended) return;
  if (may_pass && now - record.first_failure->began < Patience(path, record.has_worked, grace))
    return;
  std::string cause = Printable(failure.what());
  if (may_pass) {
    cause = fmt::format(
        "UCX does not get through, though TCP does: {}. Check the fabric and the firewall with "
        "ucx_perftest, or use transport=tcp",
        cause);
  }
  if (path == Path::kUcx) Fail(failure.code(), "cannot use the agent at {}: {}", agent_, cause);
  if (!fallback_.empty()) return;
  fallback_ = cause;
  std::fprintf(stderr, "mtier: the agent at %s is reached over TCP: %s\n", agent_.c_str(),
               cause.c_str());
}

}  // namespace mtier::client
