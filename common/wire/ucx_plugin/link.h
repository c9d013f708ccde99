// One end of a wire: a worker of its own, with one endpoint. Each part is one tagged message.
//
// UCX cannot cancel a send, nor a receive that has begun. So whatever goes wrong, the worker is
// destroyed before the call ends, and with it every socket and queue pair that could reach a
// buffer.
#pragma once

#include <ucp/api/ucp.h>

#include <atomic>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/wire/ucx_plugin/api.h"
#include "common/wire/ucx_plugin/context.h"
#include "common/wire/wire.h"

namespace mtier::wire::ucx {

/// The calls are those of UcxWire, and throw Failure.
class Link {
 public:
  Link(const Context& context, int socket, Timeout timeout);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { Stop(); }

  const std::string& address() const { return address_; }
  bool takes_gpu_memory() const { return context_.takes_gpu_memory; }

  void Connect(std::string_view peer_address, uint64_t tag);
  void Send(std::span<const Bytes> parts);
  void Receive(void* data, size_t size);
  bool Await(Deadline deadline);

  /// From any thread. UCX is not called again for this link.
  void Stop();

 private:
  enum class Step { kMoved, kWoke, kEnded };

  void DropTrailers();
  void Track(ucs_status_ptr_t request);
  void Finish();
  Step Advance(Deadline deadline);
  bool SocketEnded() const;
  void CheckConnected() const;
  [[noreturn]] void Break(const std::string& cause);
  void TearDown();

  const Context& context_;
  const int socket_;
  const Timeout timeout_;
  std::string address_;
  std::atomic<bool> stopping_ = false;

  /// Held through each call, except while it sleeps. Only Stop contends for it.
  std::mutex mutex_;
  ucp_worker_h worker_ = nullptr;
  int events_ = -1;
  ucp_ep_h endpoint_ = nullptr;
  ucp_tag_t tag_ = 0;
  std::vector<void*> requests_;
  size_t received_ = 0;
  ucs_status_t peer_status_ = UCS_OK;
  bool socket_ended_ = false;
  std::string cause_ = "the wire is not connected";
};

}  // namespace mtier::wire::ucx
