#include "common/unix_socket.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "common/protocol.h"

namespace mtier {
namespace {

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

}  // namespace

UnixAddress::UnixAddress(const std::string& path) {
  address_.sun_family = AF_UNIX;
  std::string name = path;
  const size_t slash = path.rfind('/');
  if (name.size() >= sizeof address_.sun_path && slash != std::string::npos) {
    directory_.Reset(open(path.substr(0, slash + 1).c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (!directory_) error_ = errno;
    name = ProcPath(directory_).append(path.substr(slash));
  }
  if (name.size() >= sizeof address_.sun_path) error_ = ENAMETOOLONG;
  name.copy(address_.sun_path, sizeof address_.sun_path - 1);
}

int UnixAddress::Bind(int socket) const {
  if (error_ != 0) return error_;
  const auto* address = reinterpret_cast<const sockaddr*>(&address_);
  return bind(socket, address, sizeof address_) == 0 ? 0 : errno;
}

int UnixAddress::Connect(int socket) const {
  if (error_ != 0) return error_;
  const auto* address = reinterpret_cast<const sockaddr*>(&address_);
  return connect(socket, address, sizeof address_) == 0 ? 0 : errno;
}

int SendPacket(int socket, std::string_view bytes, int descriptor) {
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  Control control;
  if (descriptor >= 0) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = control.bytes.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  }
  return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? errno : 0;
}

Packet ReceivePacket(int socket, bool take_descriptor) {
  std::array<char, kMaxPacketBytes> buffer;
  iovec data{buffer.data(), buffer.size()};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  Control control;
  if (take_descriptor) {
    message.msg_control = control.bytes.data();
    // CMSG_SPACE would leave room for a second descriptor, which nothing would close.
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  ssize_t length = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  // A peer that closed with packets unread is reported once, ahead of the last ones it sent.
  if (length < 0 && errno == ECONNRESET) {
    length = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  }
  Packet packet;
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) return packet;
  const cmsghdr* header = length < 0 ? nullptr : CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS &&
      header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    packet.descriptor.Reset(descriptor);
  }
  if (length <= 0 || (message.msg_flags & MSG_TRUNC) != 0) {
    packet.state = Packet::State::kClosed;
    return packet;
  }
  packet.state = Packet::State::kReceived;
  packet.bytes.assign(buffer.data(), static_cast<size_t>(length));
  return packet;
}

bool AwaitFd(int fd, short events, Deadline deadline) {
  pollfd watched{fd, events, 0};
  int ready = 0;
  do {
    ready = poll(&watched, 1, MillisecondsUntil(deadline));
  } while (ready < 0 && errno == EINTR);
  return ready > 0;
}

}  // namespace mtier
