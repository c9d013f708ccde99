#include "client/connection/daemon_link.h"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <thread>

#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxIdleChannels = 4;
// A call is given a second more for each of these that the daemon must fault, or flush to a drive.
constexpr uint64_t kBytesPerExtraSecond = 128 * kMiB;
constexpr auto kAskAgainPause = 100ms;
constexpr auto kBacklogPause = 5ms;
constexpr auto kCancelCheck = 50ms;
// A dying daemon's sockets close one by one, and it may free gigabytes in between.
constexpr std::chrono::milliseconds kCloseWait = 10s;

// Empty if nothing listens there.
PrivateFd Dial(const std::string& path, int type, Deadline deadline) {
  PrivateFd socket([type] {
    Fd opened(::socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!opened) FailErrno(errno, "connect to mtierd");
    return opened;
  });
  int error = 0;
  // A full backlog cannot be polled for.
  while ((error = UnixAddress(path).Connect(socket.get())) == EAGAIN) {
    if (Clock::now() >= deadline) FailSilent();
    std::this_thread::sleep_for(kBacklogPause);
  }
  if (error == 0) return socket;
  if (error == EACCES || error == EPERM) {
    Fail(Code::kPermission,
         "this user may not connect to {}. Join the socket's group (sudo usermod -aG mtier $USER) "
         "and log in again",
         Quote(path));
  }
  if (error == EMFILE || error == ENFILE || error == ENOMEM) FailErrno(error, "connect to mtierd");
  return {};
}

[[noreturn]] void FailNoDaemon(std::vector<std::string> paths) {
  for (std::string& path : paths) path = Quote(path);
  throw HungUp(fmt::format(
      "no mtierd is listening at {}. Start it (systemctl start mtierd), point MTIER_SOCKET at its "
      "socket, or use a private one: mtierctl run -- COMMAND",
      fmt::join(paths, " or ")));
}

std::string CommandLine() {
  std::string command(kMaxCommandBytes, '\0');
  std::ifstream file("/proc/self/cmdline");
  command.resize(file.read(command.data(), std::ssize(command)).gcount());
  std::replace(command.begin(), command.end(), '\0', ' ');
  return std::string(Trim(command));
}

}  // namespace

void DaemonLink::Connect(const Settings& settings) {
  const Deadline deadline = Clock::now() + timeout_;
  for (auto path = settings.sockets.begin(); !side_; ++path) {
    if (path == settings.sockets.end()) FailNoDaemon(settings.sockets);
    path_ = *path;
    side_ = Dial(path_ + kSideSocketSuffix, SOCK_SEQPACKET, deadline);
  }
  Greet(settings, deadline);
  // Opened now, so that a process which later runs out of descriptors can still release.
  idle_.push_back(OpenChannel(deadline));
}

void DaemonLink::Greet(const Settings& settings, Deadline deadline) {
  v1::ClientPacket greeting;
  v1::Hello& hello = *greeting.mutable_hello();
  hello.set_protocol_version(kProtocolVersion);
  hello.set_job(std::string(Prefix(settings.job, kMaxJobBytes)));
  hello.set_command(CommandLine());
  hello.set_observer(settings.observer);
  // If this fails the daemon has hung up, perhaps after saying why.
  SendPacket(side_.get(), greeting.SerializeAsString());

  Packet received;
  while ((received = ReceivePacket(side_.get(), false)).state == Packet::State::kNone) {
    if (cancelled_) FailHungUp();
    if (Clock::now() >= deadline) FailSilent();
    AwaitFd(side_.get(), POLLIN, std::min(deadline, Clock::now() + kCancelCheck));
  }
  v1::DaemonPacket answer;
  if (!answer.ParseFromString(received.bytes)) FailHungUp();
  if (answer.has_refusal()) {
    throw Failure(CodeFromWire(answer.refusal().code()), answer.refusal().message());
  }
  if (!answer.has_welcome()) FailHungUp();
  token_ = answer.welcome().token();
  temporary_ = answer.welcome().temporary();
}

bool DaemonLink::AwaitClose() {
  if (!cancelled_) AwaitFd(side_.get(), POLLRDHUP, Clock::now() + std::min(kCloseWait, timeout_));
  Drain();
  return !open_;
}

bool DaemonLink::DaemonLives() const {
  pollfd hung_up = {side_.get(), POLLRDHUP, 0};
  return open_ && poll(&hung_up, 1, 0) <= 0;
}

void DaemonLink::Drain() {
  const std::lock_guard lock(mutex_);
  while (open_) {
    Packet received;
    PrivateFd descriptor([&] {
      received = ReceivePacket(side_.get(), true);
      return std::move(received.descriptor);
    });
    if (received.state == Packet::State::kNone) return;
    if (received.state == Packet::State::kClosed) {
      open_ = false;
      wake_();
    } else if (v1::DaemonPacket packet; packet.ParseFromString(received.bytes)) {
      HandlePacket(packet, std::move(descriptor));
    }
  }
}

void DaemonLink::HandlePacket(const v1::DaemonPacket& packet, PrivateFd descriptor) {
  if (packet.has_lease_descriptor()) {
    const uint64_t lease = packet.lease_descriptor().lease_id();
    if (const auto awaited = awaited_.find(lease); awaited != awaited_.end()) {
      awaited->second = std::move(descriptor);
    } else {
      unreleased_.push_back(lease);  // granted after its call had timed out
      wake_();
    }
  } else if (packet.has_notice()) {
    if (packet.notice().reloaded()) ++reloads_;
    if (!notice_) notice_.emplace();
    notice_->MergeFrom(packet.notice());
    wake_();
  }
}

std::optional<v1::Notice> DaemonLink::TakeNotice() {
  const std::lock_guard lock(mutex_);
  return std::exchange(notice_, std::nullopt);
}

void DaemonLink::Report(const v1::Report& report) {
  v1::ClientPacket packet;
  *packet.mutable_report() = report;
  // If it is lost, the daemon waits until its time-out, and its count of bytes moved falls short.
  SendPacket(side_.get(), packet.SerializeAsString());
}

std::unique_ptr<Channel> DaemonLink::OpenChannel(Deadline deadline) const {
  PrivateFd socket = Dial(path_, SOCK_STREAM, deadline);
  if (!socket) FailNoDaemon({path_});
  return std::make_unique<Channel>(std::move(socket));
}

// Nobody reads an idle channel, so the daemon may have closed it. Every call is safe to repeat.
Channel::Reply DaemonLink::Exchange(std::string_view method, std::string_view request,
                                    Deadline deadline) {
  if (std::unique_lock lock(mutex_); !idle_.empty()) {
    std::unique_ptr<Channel> channel = std::move(idle_.back());
    idle_.pop_back();
    lock.unlock();
    try {
      return ExchangeOn(std::move(channel), method, request, deadline);
    } catch (const Failure& failure) {
      Drain();
      if (failure.code() != Code::kUnavailable || !open_ || cancelled_) throw;
    }
  }
  return ExchangeOn(OpenChannel(deadline), method, request, deadline);
}

Channel::Reply DaemonLink::ExchangeOn(std::unique_ptr<Channel> channel, std::string_view method,
                                      std::string_view request, Deadline deadline) {
  std::unique_lock lock(mutex_);
  if (cancelled_) FailHungUp();
  busy_.push_back(channel.get());
  lock.unlock();
  Channel::Reply reply;
  try {
    reply = channel->Call(method, token_, request, deadline);
  } catch (...) {
    lock.lock();
    std::erase(busy_, channel.get());
    throw;
  }
  lock.lock();
  std::erase(busy_, channel.get());
  if (idle_.size() < kMaxIdleChannels) idle_.push_back(std::move(channel));
  return reply;
}

void DaemonLink::CancelCalls() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  for (const Channel* channel : busy_) channel->Cancel();
}

void DaemonLink::Call(std::string_view method, const google::protobuf::MessageLite& request,
                      google::protobuf::MessageLite& response, uint64_t bytes) {
  const std::string encoded = request.SerializeAsString();
  const auto timeout = timeout_ + bytes / kBytesPerExtraSecond * 1s;
  const Deadline last_try = Clock::now() + std::chrono::milliseconds(kMaxGraceMs);
  const Deadline deadline = Clock::now() + timeout;
  // So that the daemon's answer takes in all that this client has freed.
  SendReleases(deadline);
  Channel::Reply reply = Exchange(method, encoded, deadline);
  while (CodeFromWire(reply.status) == Code::kNotYet) {
    if (Clock::now() >= last_try) throw Failure(Code::kUnavailable, reply.text);
    std::this_thread::sleep_for(kAskAgainPause);
    reply = Exchange(method, encoded, Clock::now() + timeout);
  }
  if (reply.status != 0) {
    // A daemon that is stopping, or its successor, would give a reason that misleads.
    Drain();
    if (!open_ || reply.text.empty()) FailHungUp();
    throw Failure(CodeFromWire(reply.status), reply.text);
  }
  if (!response.ParseFromString(reply.text)) {
    Fail(Code::kInternal, "mtierd's answer to {} cannot be read. Install matching versions",
         method);
  }
}

PrivateFd DaemonLink::Acquire(std::string_view method, uint64_t lease, uint64_t bytes,
                              const google::protobuf::MessageLite& request,
                              google::protobuf::MessageLite& response) {
  std::unique_lock lock(mutex_);
  awaited_[lease];
  lock.unlock();
  try {
    Call(method, request, response, bytes);
    Drain();  // the descriptor was sent before the reply
  } catch (const Failure& failure) {
    lock.lock();
    awaited_.erase(lease);
    lock.unlock();
    if (failure.code() != Code::kOutOfMemory && failure.code() != Code::kNotFound) Release(lease);
    throw;
  }
  lock.lock();
  return std::move(awaited_.extract(lease).mapped());
}

void DaemonLink::Release(uint64_t lease) {
  const std::lock_guard lock(mutex_);
  unreleased_.push_back(lease);
  wake_();
}

bool DaemonLink::SendReleases(Deadline deadline) {
  std::unique_lock lock(mutex_);
  if (!released_.wait_until(lock, deadline, [this] { return !releasing_; })) return false;
  if (unreleased_.empty() || !open_) return true;
  v1::ReleaseRequest request;
  request.mutable_lease_ids()->Add(unreleased_.begin(), unreleased_.end());
  releasing_ = true;
  lock.unlock();
  bool sent = false;
  try {
    sent = Exchange("Release", request.SerializeAsString(), deadline).status == 0;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they stay for the next try
  }
  lock.lock();
  if (sent) unreleased_.erase(unreleased_.begin(), unreleased_.begin() + request.lease_ids_size());
  releasing_ = false;
  released_.notify_all();
  return sent;
}

}  // namespace mtier::client
