#include "daemon/service/side_server.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <cerrno>
#include <fstream>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxClients = 4096;
// Newcomers are turned away this far short of the descriptor limit, so that the clients already
// here can go on leasing.
constexpr rlim_t kSpareDescriptors = 32;
// Caps the packets, and so the descriptors, queued for a client that does not read: too many in
// flight would make sends to every client fail.
constexpr int kSendBufferBytes = 32 << 10;

// In a user namespace, all the users that it does not map appear as this one.
std::optional<uint32_t> UnmappedUid() {
  uint64_t inside = 0;
  uint64_t outside = 0;
  uint64_t count = UINT32_MAX;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  if (count == UINT32_MAX) return std::nullopt;
  uint32_t uid = 65534;
  std::ifstream("/proc/sys/kernel/overflowuid") >> uid;
  return uid;
}

void Refuse(const Fd& socket, const Failure& failure) {
  spdlog::debug("refused a client: {}", failure.what());
  v1::DaemonPacket packet;
  packet.mutable_refusal()->set_code(static_cast<uint32_t>(failure.code()));
  packet.mutable_refusal()->set_message(failure.what());
  SendPacket(socket.get(), packet.SerializeAsString());
}

void CheckRoom(const Fd& socket, size_t clients) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  // Descriptors are numbered lowest first.
  if (static_cast<rlim_t>(socket.get()) + kSpareDescriptors >= files.rlim_cur) {
    Fail(Code::kUnavailable, "mtierd is near its limit of {} open files. Raise its LimitNOFILE",
         files.rlim_cur);
  }
  if (clients >= kMaxClients) {
    Fail(Code::kUnavailable, "mtierd is at its limit of {} clients. End some", kMaxClients);
  }
}

}  // namespace

SideServer::SideServer(EventLoop& loop, Broker& broker, std::string boot_id)
    : loop_(loop), broker_(broker), boot_id_(std::move(boot_id)), unmapped_uid_(UnmappedUid()) {}

void SideServer::Adopt(Fd socket) {
  ucred caller{};
  try {
    CheckRoom(socket, peers_.size());
    socklen_t length = sizeof caller;
    if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &caller, &length) != 0) {
      FailErrno(errno, "identify the client");
    }
    if (caller.uid == unmapped_uid_) {
      Fail(Code::kPermission,
           "this user has no uid in mtierd's user namespace. Map it, or run mtierd outside");
    }
  } catch (const Failure& failure) {
    return Refuse(socket, failure);
  }
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &kSendBufferBytes, sizeof kSendBufferBytes);

  const auto peer = peers_.emplace(peers_.end());
  try {
    peer->socket = std::make_shared<const Fd>(std::move(socket));
    peer->identity = {.pid = static_cast<uint32_t>(caller.pid), .uid = caller.uid};
    peer->socket_watch.emplace(loop_, peer->socket->get(), [this, peer] { Read(peer); });
    // A child may inherit the socket and keep it open. Where there is no pidfd, the socket must do.
    peer->process.Reset(static_cast<int>(syscall(SYS_pidfd_open, caller.pid, 0)));
    if (peer->process) {
      peer->process_watch.emplace(loop_, peer->process.get(), [this, peer] { Drop(peer); });
    }
  } catch (...) {
    Drop(peer);
    throw;
  }
}

void SideServer::Read(PeerRef peer) {
  const Packet received = ReceivePacket(peer->socket->get(), false);
  if (received.state == Packet::State::kNone) return;
  if (received.state == Packet::State::kClosed) return Drop(peer);
  v1::ClientPacket packet;
  const bool understood = packet.ParseFromString(received.bytes);
  if (peer->client) {
    // A bad packet is no reason to end leases that hold someone's only copy.
    if (understood && packet.has_report()) broker_.Report(*peer->client, packet.report());
    return;
  }
  try {
    if (!understood || !packet.has_hello()) {
      Fail(Code::kInvalidArgument, "the first packet must be a mtier.v1.ClientPacket with a hello");
    }
    Admit(*peer, packet.hello());
  } catch (const Failure& failure) {
    Refuse(*peer->socket, failure);
    Drop(peer);
  }
}

void SideServer::Admit(Peer& peer, const v1::Hello& hello) {
  if (hello.protocol_version() != kProtocolVersion) {
    Fail(Code::kUnsupported,
         "the client speaks protocol version {}, and mtierd {} speaks version {}. "
         "Install matching versions of mtier and mtierd",
         hello.protocol_version(), MTIER_VERSION, kProtocolVersion);
  }
  peer.identity.job = ValidUtf8(Prefix(hello.job(), kMaxJobBytes));
  peer.identity.command = ValidUtf8(Prefix(hello.command(), kMaxCommandBytes));
  peer.identity.observer = hello.observer();
  const Broker::Admission admission = broker_.Connect(peer.identity, peer.socket);
  peer.client = admission.client;
  spdlog::debug("{} has connected, as uid {}", Label(peer.identity), peer.identity.uid);

  v1::DaemonPacket packet;
  v1::Welcome& welcome = *packet.mutable_welcome();
  welcome.set_protocol_version(kProtocolVersion);
  welcome.set_token(admission.token);
  welcome.set_boot_id(boot_id_);
  welcome.add_capabilities("leases");
  SendPacket(peer.socket->get(), packet.SerializeAsString());
}

void SideServer::Drop(PeerRef peer) {
  if (peer->client) broker_.Disconnect(*peer->client);
  peers_.erase(peer);
}

}  // namespace mtier::daemon
