// What the agent does for a connection once it is welcomed. Each role has a file, and runs on the
// connection's thread until it throws: Broken, or a Failure that the caller is to be told last.
#pragma once

#include "daemon/agent/rate_limited_log.h"
#include "daemon/agent/remote_clients.h"
#include "daemon/agent/settings.h"
#include "daemon/agent/staging.h"
#include "daemon/policy/message_budget.h"

namespace mtier::daemon::agent {

/// What all connections share.
struct Context {
  const Settings& settings;
  Service& service;
  RemoteClientTable clients{service, settings};
  StagingPool staging{settings.staging / settings.chunk, settings.chunk};
  FairSemaphore workers{settings.workers};
  /// For the copies of manifests that replies hold.
  MessageBudget replies{8 * kMaxManifestBytes, kMaxManifestBytes};
  RateLimitedLog log;
};

[[noreturn]] void ServeDaemonConnection(Context& context, wire::Wire& wire, int socket);
[[noreturn]] void ServeControlConnection(Context& context, wire::Wire& wire,
                                         RemoteClientTable::Connection& connection);
[[noreturn]] void ServeDataConnection(Context& context, wire::Wire& wire,
                                      RemoteClientTable::Connection& connection);

/// For a request that belongs to another role, or to a later version.
[[noreturn]] inline void FailMisplaced(const v1::AgentRequest& request, std::string_view role) {
  if (request.body_case() == v1::AgentRequest::BODY_NOT_SET) {
    Fail(Code::kUnsupported,
         "the agent, mtierd {}, does not know this request. Install matching versions",
         MTIER_VERSION);
  }
  Fail(Code::kPermission, "{} may not ask the agent for {}. See mtier/v1/agent.proto", role,
       v1::AgentRequest::descriptor()->FindFieldByNumber(request.body_case())->name());
}

}  // namespace mtier::daemon::agent
