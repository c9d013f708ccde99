#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/clock.h"
#include "common/fd.h"

namespace mtier::daemon {

struct Service;

/// Serves mtier.v1.Tier, health and reflection on the connections it is handed, on gRPC's threads.
/// Only its source file includes gRPC, which is slow to compile.
class GrpcServer {
 public:
  /// Called on any thread.
  struct Hooks {
    std::function<void()> reload;  // throws Failure
    /// Told of each call to one of Tier's methods. May be empty.
    std::function<void(std::string_view method, Clock::duration taken)> answered;
  };

  GrpcServer(Service& service, const std::string& boot_id, Hooks hooks);
  ~GrpcServer();

  void Adopt(Fd connection);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace mtier::daemon
