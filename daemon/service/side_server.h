// The daemon's end of the side socket: it admits clients, hears their reports, and sees them die.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/failure.h"
#include "common/fd.h"
#include "daemon/loop/event_loop.h"
#include "daemon/service/service.h"

namespace mtier::daemon {

/// Lives on the event loop's thread. Its end disconnects nobody: a client outlives the daemon, and
/// what it has at an agent must too.
class SideServer {
 public:
  SideServer(EventLoop& loop, Service& service, std::string boot_id, bool temporary);

  /// What this machine makes it do without, and why.
  static std::vector<std::string> Fallbacks();
  static void Refuse(const Fd& socket, const Failure& failure);

  void Adopt(Fd socket);
  /// Once the loop has stopped: so that clients know why their calls are about to fail.
  void HangUp() const;

 private:
  class Socket;

  struct Peer {
    std::shared_ptr<Socket> socket;
    Fd process;
    Identity identity;
    std::optional<ClientId> client;  // from its Hello on
    EventLoop::Source socket_watch;
    EventLoop::Source process_watch;
  };
  using PeerRef = std::list<Peer>::iterator;

  void Read(PeerRef peer);
  void Admit(Peer& peer, const v1::Hello& hello);
  void Drop(PeerRef peer);

  EventLoop& loop_;
  Service& service_;
  std::string boot_id_;
  bool temporary_;
  std::optional<uint32_t> unmapped_uid_;
  std::optional<uint32_t> unmapped_gid_;
  std::list<Peer> peers_;
};

}  // namespace mtier::daemon
