#pragma once

#include <memory>
#include <string>

#include "common/fd.h"

namespace mtier::daemon {

class Catalog;
class Router;

/// Serves mtier.v1.Tier, health and reflection on the connections it is handed, on gRPC's threads.
/// Only its source file includes gRPC, which is slow to compile.
class GrpcServer {
 public:
  GrpcServer(const Catalog& catalog, Router& router, const std::string& boot_id);
  ~GrpcServer();

  void Adopt(Fd connection);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace mtier::daemon
