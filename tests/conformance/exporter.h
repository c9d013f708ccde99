// A second process that owns device memory, as the daemon does. It is forked before this process
// initializes CUDA, and hands over what it exported through a socket.
#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <functional>

namespace conformance {

struct Offer {
  CUresult result = CUDA_SUCCESS;  ///< Of making the memory; the rest is empty if that failed.
  CUmemFabricHandle fabric{};
  CUipcMemHandle ipc{};
  int fd = -1;  ///< Valid in whichever process holds the offer.
};

class Exporter {
 public:
  /// Runs `make` in the new process, which then idles until it is killed.
  explicit Exporter(const std::function<Offer()>& make);
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter() { Kill(); }

  const Offer& offer() const { return offer_; }

  /// Returns once the process is gone.
  void Kill();

 private:
  pid_t pid_ = 0;
  Offer offer_;
};

}  // namespace conformance
