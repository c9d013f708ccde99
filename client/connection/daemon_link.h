// This client's link to one run of the daemon: the side socket, whose closing ends every lease, and
// channels for calls. It has no thread. Whoever needs a packet reads the side socket, and keeps
// what is meant for others.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/connection/channel.h"
#include "client/connection/settings.h"
#include "mtier/v1/service.pb.h"
#include "mtier/v1/side.pb.h"

namespace mtier::client {

/// Thread-safe.
class DaemonLink {
 public:
  /// `wake` is called when TakeNotice or open() has news, or there are releases to send.
  DaemonLink(std::chrono::milliseconds timeout, std::function<void()> wake)
      : timeout_(timeout), wake_(std::move(wake)) {}

  /// Once, before anything but CancelCalls. Throws Failure.
  void Connect(const Settings& settings);

  const std::string& path() const { return path_; }
  int side_socket() const { return side_.get(); }
  /// As of the last Drain.
  bool open() const { return open_; }
  /// As of now, at the cost of a system call.
  bool DaemonLives() const;
  /// After HungUp: whether that was the daemon's end, which takes a moment to reach every socket.
  bool AwaitClose();
  bool temporary() const { return temporary_; }
  /// How often the daemon has said that its configuration has changed.
  uint64_t reloads() const { return reloads_; }

  /// Reads what has arrived on the side socket, without waiting.
  void Drain();
  /// All the notices since the last, as one.
  std::optional<v1::Notice> TakeNotice();
  void Report(const v1::Report& report);

  /// The daemon is given longer if it has to prepare `bytes`, and is asked again for as long as it
  /// expects an agent back.
  template <typename Response>
  Response Call(std::string_view method, const google::protobuf::MessageLite& request,
                uint64_t bytes = 0) {
    Response response;
    Call(method, request, response, bytes);
    return response;
  }

  /// A call that grants `lease` on about `bytes`, and may send a descriptor, which this returns. A
  /// lease that may have been granted when this throws is released later.
  PrivateFd Acquire(std::string_view method, uint64_t lease, uint64_t bytes,
                    const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& response);
  /// Never waits. The daemon is told by SendReleases, or ahead of the next call.
  void Release(uint64_t lease);
  /// Whether the daemon has heard of every release so far. Waits up to the time-out for that.
  bool SendReleases() { return SendReleases(Clock::now() + timeout_); }

  /// Calls fail at once from now on, those that are running too.
  void CancelCalls();

 private:
  bool SendReleases(Deadline deadline);
  void Greet(const Settings& settings, Deadline deadline);
  void Call(std::string_view method, const google::protobuf::MessageLite& request,
            google::protobuf::MessageLite& response, uint64_t bytes);
  Channel::Reply Exchange(std::string_view method, std::string_view request, Deadline deadline);
  Channel::Reply ExchangeOn(std::unique_ptr<Channel> channel, std::string_view method,
                            std::string_view request, Deadline deadline);
  std::unique_ptr<Channel> OpenChannel(Deadline deadline) const;
  void HandlePacket(const v1::DaemonPacket& packet, PrivateFd descriptor);

  const std::chrono::milliseconds timeout_;
  const std::function<void()> wake_;
  std::string path_;
  std::string token_;
  bool temporary_ = false;
  PrivateFd side_;
  std::atomic<bool> open_ = true;
  std::atomic<bool> cancelled_ = false;
  std::atomic<uint64_t> reloads_ = 0;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Channel>> idle_;
  std::vector<const Channel*> busy_;
  std::map<uint64_t, PrivateFd> awaited_;  // by lease, while its call runs
  std::vector<uint64_t> unreleased_;
  bool releasing_ = false;  // a call for the first of those is running
  std::condition_variable released_;
  std::optional<v1::Notice> notice_;
};

}  // namespace mtier::client
