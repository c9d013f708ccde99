// All that the daemon does for its clients, apart from how their calls arrive. gRPC and the side
// socket, the agent and the simulation each drive this same object.
#pragma once

#include "daemon/service/administration.h"
#include "daemon/service/leases.h"
#include "daemon/service/share_directory.h"

namespace mtier::daemon {

/// Thread-safe.
struct Service {
  struct Admission {
    ClientId client = 0;
    std::string token;
  };

  Service(Catalog catalog, DescriptorStore& store)
      : state(std::move(catalog)), recovery(state, store), shares(state, store, recovery) {}

  Admission Connect(Identity identity, std::shared_ptr<ClientChannel> channel);
  /// Ends all the client's leases and holds. Does not wait for any agent.
  void Disconnect(ClientId client);
  void Report(ClientId client, const v1::Report& report);
  std::optional<Identity> FindClient(const std::string& token) const;

  std::shared_ptr<const Catalog> catalog() const { return state.catalog(); }

  ServiceState state;
  LeaseService leases{state};
  Recovery recovery;
  ShareDirectory shares;
  Administration admin{state, recovery};
};

}  // namespace mtier::daemon
