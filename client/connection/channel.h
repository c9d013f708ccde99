// Unary gRPC calls over nghttp2, one at a time, on the caller's thread. grpc++ is not used here
// because it keeps threads and global state that do not survive a fork, and every DataLoader forks.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "client/base/fork.h"
#include "common/clock.h"
#include "common/failure.h"

struct nghttp2_session;

namespace mtier::client {

class Channel {
 public:
  struct Reply {
    unsigned status = 0;  // gRPC's; 0 is success
    std::string text;     // the response, or what went wrong
  };

  /// `socket` is connected and does not block.
  explicit Channel(PrivateFd socket);

  /// Calls a method of mtier.v1.Tier. Throws Failure if no answer comes, and the channel must then
  /// be destroyed, which cancels the call.
  Reply Call(std::string_view method, std::string_view token, std::string_view request,
             Deadline deadline);

  /// Makes the call that is running, or the next, fail at once. From any thread.
  void Cancel() const;

 private:
  void Flush(Deadline deadline);
  void Receive(Deadline deadline);

  PrivateFd socket_;
  std::unique_ptr<nghttp2_session, void (*)(nghttp2_session*)> session_;
};

/// The daemon is not there, or went during a call. It may be restarting.
class HungUp : public Failure {
 public:
  explicit HungUp(const std::string& message) : Failure(Code::kUnavailable, message) {}
};

/// The failures of a daemon that does not answer, for both of its sockets.
[[noreturn]] void FailHungUp();
[[noreturn]] void FailSilent();

}  // namespace mtier::client
