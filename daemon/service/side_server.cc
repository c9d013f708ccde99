#include "daemon/service/side_server.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/syscall.h>

#include <cerrno>
#include <fstream>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxClients = 4096;
// Caps the packets, and so the descriptors, queued for a client that does not read: too many in
// flight would make sends to every client fail.
constexpr int kSendBufferBytes = 32 << 10;

// In a user namespace, all the users or groups that it does not map appear as this one. `kind` is
// "uid" or "gid".
std::optional<uint32_t> Unmapped(const std::string& kind) {
  uint64_t inside = 0;
  uint64_t outside = 0;
  uint64_t count = 0;
  std::ifstream map("/proc/self/" + kind + "_map");
  map >> inside >> outside >> count;
  if (!map.is_open() || count == UINT32_MAX) return std::nullopt;
  uint32_t id = 65534;
  std::ifstream("/proc/sys/kernel/overflow" + kind) >> id;
  return id;
}

// None on a kernel before 4.13, which cannot tell.
std::vector<uint32_t> SupplementaryGroups(const Fd& socket) {
  socklen_t length = 0;
  gid_t none = 0;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERGROUPS, &none, &length);
  std::vector<uint32_t> groups(length / sizeof(gid_t));
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERGROUPS, groups.data(), &length) != 0) return {};
  return groups;
}

Fd OpenProcess(pid_t pid) { return Fd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))); }

}  // namespace

class SideServer::Socket final : public ClientChannel {
 public:
  explicit Socket(Fd connected) : fd(std::move(connected)) {}

  bool SendNotice(const v1::Notice& notice) override {
    v1::DaemonPacket packet;
    *packet.mutable_notice() = notice;
    const int error = SendPacket(fd.get(), packet.SerializeAsString());
    // A closed socket is a client about to be removed, and its leases are worth waiting for.
    return error == 0 || error == EPIPE || error == ECONNRESET;
  }

  void SendDescriptor(LeaseId lease, Fd descriptor) override {
    v1::DaemonPacket packet;
    packet.mutable_lease_descriptor()->set_lease_id(lease);
    if (const int error = SendPacket(fd.get(), packet.SerializeAsString(), descriptor.get())) {
      Fail(Code::kUnavailable, "cannot send the descriptor ({}). Keep reading the side socket",
           ErrnoText(error));
    }
  }

  const Fd fd;
};

SideServer::SideServer(EventLoop& loop, Service& service, std::string boot_id, bool temporary)
    : loop_(loop),
      service_(service),
      boot_id_(std::move(boot_id)),
      temporary_(temporary),
      unmapped_uid_(Unmapped("uid")),
      unmapped_gid_(Unmapped("gid")) {}

std::vector<std::string> SideServer::Fallbacks() {
  if (OpenProcess(getpid())) return {};
  return {fmt::format("sockets alone to see that a client has died: pidfd_open is refused ({})",
                      ErrnoText(errno))};
}

void SideServer::Refuse(const Fd& socket, const Failure& failure) {
  spdlog::debug("refused a client: {}", failure.what());
  v1::DaemonPacket packet;
  packet.mutable_refusal()->set_code(static_cast<uint32_t>(failure.code()));
  packet.mutable_refusal()->set_message(failure.what());
  SendPacket(socket.get(), packet.SerializeAsString());
}

void SideServer::Adopt(Fd socket) {
  ucred caller{};
  try {
    if (peers_.size() >= kMaxClients) {
      Fail(Code::kUnavailable, "mtierd is at its limit of {} clients. End some", kMaxClients);
    }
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
    peer->socket = std::make_shared<Socket>(std::move(socket));
    std::vector<uint32_t> groups = SupplementaryGroups(peer->socket->fd);
    groups.push_back(caller.gid);
    std::erase(groups, unmapped_gid_);
    peer->identity = {.pid = static_cast<uint32_t>(caller.pid),
                      .credentials = {caller.uid, std::move(groups)}};
    peer->socket_watch = loop_.OnReadable(peer->socket->fd.get(), [this, peer] { Read(peer); });
    // A child may inherit the socket and keep it open. Where there is no pidfd, the socket must do.
    peer->process = OpenProcess(caller.pid);
    if (!peer->process && errno == ESRCH) return Drop(peer);
    if (peer->process) {
      peer->process_watch = loop_.OnReadable(peer->process.get(), [this, peer] { Drop(peer); });
    }
  } catch (...) {
    Drop(peer);
    throw;
  }
}

void SideServer::HangUp() const {
  for (const Peer& peer : peers_) shutdown(peer.socket->fd.get(), SHUT_RDWR);
}

void SideServer::Read(PeerRef peer) {
  const Packet received = ReceivePacket(peer->socket->fd.get(), false);
  if (received.state == Packet::State::kNone) return;
  // An empty or oversized packet reads as a closed socket too.
  const bool unreadable = received.state == Packet::State::kClosed;
  if (unreadable && AwaitFd(peer->socket->fd.get(), POLLRDHUP, Clock::now())) return Drop(peer);
  try {
    v1::ClientPacket packet;
    if (unreadable) {
      Fail(Code::kInvalidArgument, "the packet is empty or too large. Send 1 byte to {}",
           FormatSize(kMaxPacketBytes));
    }
    if (!packet.ParseFromString(received.bytes)) {
      Fail(Code::kInvalidArgument,
           "the packet is not a ClientPacket. Build it from mtier/v1/side.proto");
    }
    if (peer->client) {
      if (packet.has_report()) service_.Report(*peer->client, packet.report());
    } else if (packet.has_hello()) {
      Admit(*peer, packet.hello());
    } else {
      Fail(Code::kInvalidArgument, "the first packet has no hello. Send one first");
    }
  } catch (const Failure& failure) {
    Refuse(peer->socket->fd, failure);
    // A bad packet is no reason to end leases that hold someone's only copy.
    if (!peer->client) Drop(peer);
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
  const Service::Admission admission = service_.Connect(peer.identity, peer.socket);
  peer.client = admission.client;
  spdlog::debug("{} has connected, as uid {}", Label(peer.identity), peer.identity.credentials.uid);

  v1::DaemonPacket packet;
  v1::Welcome& welcome = *packet.mutable_welcome();
  welcome.set_protocol_version(kProtocolVersion);
  welcome.set_token(admission.token);
  welcome.set_temporary(temporary_);
  welcome.set_boot_id(boot_id_);
  for (const char* name : {"leases", "shares", "admin", "restart", "versions"})
    welcome.add_capabilities(name);
  SendPacket(peer.socket->fd.get(), packet.SerializeAsString());
}

void SideServer::Drop(PeerRef peer) {
  if (peer->client) service_.Disconnect(*peer->client);
  peers_.erase(peer);
}

}  // namespace mtier::daemon
