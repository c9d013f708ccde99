#include "daemon/agent/mailbox.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "common/failure.h"
#include "common/unix_socket.h"

namespace mtier::daemon::agent {

Mailbox::Mailbox(std::function<void()> noticed) : noticed_(std::move(noticed)) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    FailErrno(errno, "take on a client at the agent");
  }
  own_end_.Reset(ends[0]);
  brokers_end_ = std::make_shared<const Fd>(ends[1]);
}

void Mailbox::Collect() {
  std::unique_lock lock(mutex_);
  const uint64_t asked_before = asked_;
  for (Packet received; (received = ReceivePacket(fd(), true)).state == Packet::State::kReceived;) {
    v1::DaemonPacket packet;
    packet.ParseFromString(received.bytes);
    if (packet.has_lease_descriptor()) {
      descriptors_[packet.lease_descriptor().lease_id()] = std::move(received.descriptor);
    } else if (packet.has_notice()) {
      asked_ = packet.notice().sequence();
      if (!packet.notice().trim_bank_ids().empty()) last_trim_ = packet.notice();
    }
  }
  const bool news = asked_ != asked_before;
  lock.unlock();
  if (news) noticed_();
}

Fd Mailbox::TakeDescriptor(uint64_t lease) {
  Collect();
  const std::lock_guard lock(mutex_);
  auto found = descriptors_.extract(lease);
  if (!found || !found.mapped()) FailErrno(EMFILE, "open a segment at the agent");
  return std::move(found.mapped());
}

std::optional<v1::Notice> Mailbox::NoticeAfter(uint64_t sent) {
  const std::lock_guard lock(mutex_);
  if (sent > answered_ || asked_ == answered_) return std::nullopt;
  v1::Notice notice = last_trim_.sequence() > answered_ ? last_trim_ : v1::Notice();
  notice.set_sequence(asked_);
  return notice;
}

void Mailbox::Answered(uint64_t sequence) {
  std::unique_lock lock(mutex_);
  answered_ = std::clamp(sequence, answered_, asked_);
  const bool more = answered_ != asked_;
  lock.unlock();
  if (more) noticed_();
}

}  // namespace mtier::daemon::agent
