// One end of a wire: a worker of its own, with one endpoint. Each part is one tagged message.
//
// UCX cannot cancel a send, nor a receive that has begun. So whatever goes wrong, the worker is
// destroyed before the call ends, and with it every socket and queue pair that could reach a
// buffer.
#pragma once

#include <ucp/api/ucp.h>

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "common/wire/ucx_plugin/api.h"
#include "common/wire/ucx_plugin/bounce_buffer.h"

namespace mtier::wire::ucx {

/// Once one call has failed, all do.
class Link final : public UcxWire {
 public:
  Link(const Context& context, int socket, Timeout timeout);
  ~Link() override;

  std::string address() const override { return address_; }
  bool TakesGpuMemory() const override { return context_.takes_gpu_memory; }
  void Connect(const std::string& peer_address, uint64_t tag) override;
  void Send(std::initializer_list<std::span<const std::byte>> parts) override;
  void Receive(std::span<std::byte> part) override;
  bool Await(Deadline deadline) override;

  /// From any thread. UCX is not called again for this link.
  void Stop();

 private:
  enum class Step { kMoved, kWoke, kEnded };

  BounceBuffer::Place PlaceFor(std::span<const std::byte> part) REQUIRES(mutex_);
  void DropTrailers() REQUIRES(mutex_);
  void Track(ucs_status_ptr_t request) REQUIRES(mutex_);
  void Finish() REQUIRES(mutex_);
  Step Advance(Deadline deadline) REQUIRES(mutex_);
  void CheckConnected() const REQUIRES(mutex_);
  [[noreturn]] void Break(const std::string& cause) REQUIRES(mutex_);
  void TearDown() REQUIRES(mutex_);

  const Context& context_;
  const int socket_;
  const Timeout timeout_;
  std::string address_;
  std::atomic<bool> stopping_ = false;

  /// Held through each call, except while it sleeps. Only Stop contends for it.
  Mutex mutex_;
  ucp_worker_h worker_ GUARDED_BY(mutex_) = nullptr;
  int events_ = -1;
  ucp_ep_h endpoint_ GUARDED_BY(mutex_) = nullptr;
  ucp_tag_t tag_ = 0;
  std::vector<void*> requests_ GUARDED_BY(mutex_);
  BounceBuffer bounce_ GUARDED_BY(mutex_){context_};
  size_t received_ = 0;
  ucs_status_t peer_status_ = UCS_OK;
  bool socket_ended_ GUARDED_BY(mutex_) = false;
  std::string cause_ GUARDED_BY(mutex_) = "the wire is not connected";
};

}  // namespace mtier::wire::ucx
