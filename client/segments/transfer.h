#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/base/background.h"
#include "common/clock.h"
#include "common/failure.h"

namespace mtier::client {

/// A device is a CUDA ordinal, or this.
inline constexpr int kHost = -1;

struct Stream {
  void* handle = nullptr;
  int device = 0;

  bool operator==(const Stream&) const = default;
};

enum class Direction { kWrite, kRead };  // of the block

/// Work that ends once, well or badly. Until then the memory on both sides is in use, even if it
/// is already known to have failed. Thread-safe, and may outlive its engine.
///
/// As it is, this class is a transfer that the host carries out, which a worker ends.
class Transfer {
 public:
  /// Must not block or throw.
  using Callback = std::function<void()>;

  virtual ~Transfer() = default;

  /// Whether it has ended, waiting until `deadline` for that.
  virtual bool Await(Deadline deadline);
  /// Work put on `stream` from now on follows this. A stream could wait for the host only in a host
  /// function or on a value, and both can deadlock.
  virtual void Precede(const Stream&) { Await(Deadline::max()); }
  /// Calls `callback` at its end, on a thread of the library's, or now if it is known to have
  /// ended.
  virtual void Then(Urgency urgency, Callback callback);
  /// The stream on which later work follows it with no wait; none if the host carries it out.
  virtual std::optional<Stream> stream() const { return std::nullopt; }

  bool Poll() { return Await(Deadline::min()); }
  /// Waits for its end, and throws its failure.
  void Finish();

  /// These report what has been seen so far, and ask no one.
  bool ended() const { return ended_.load(std::memory_order_acquire); }
  const Failure* failure() const {
    return failed_.load(std::memory_order_acquire) ? &*failure_ : nullptr;
  }

  /// For whoever carries it out. The first failure stands, and does not end it.
  void MarkFailed(const std::exception& error);
  void MarkEnded();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> ended_ = false;
  std::atomic<bool> failed_ = false;
  std::optional<Failure> failure_;
  std::vector<Callback> callbacks_;
};

using TransferPtr = std::shared_ptr<Transfer>;

/// As Transfer::Then, for the end of them all.
void WhenAllEnded(std::vector<TransferPtr> transfers, Transfer::Callback callback);

}  // namespace mtier::client
