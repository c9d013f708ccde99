// What a forked child must not inherit. A child that kept the parent's sockets would hide the
// parent's death, and one that kept its mappings would hold its memory and could write to it.
//
// The child never touches the parent's objects, whose locks other threads may have held: it sees
// that ForkCount() has changed, abandons them, and makes its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

#include "common/fd.h"

namespace mtier::client {

/// How many forks lie between the process that loaded libmtier and this one.
uint64_t ForkCount();

/// How many children have been given mappings by CopyToChildren. They are numbered from 0.
uint64_t ChildCount();

/// Whether a child numbered from `first` to before `end`, or a descendant of one, may still have
/// those mappings. It has them until it exits or runs another program. Call it with no NoFork held.
bool ChildLives(uint64_t first, uint64_t end);

/// No thread forks while this lives. Hold it briefly, and only one at a time.
class NoFork {
 public:
  NoFork();

 private:
  std::lock_guard<std::mutex> lock_;
};

/// A descriptor that is closed in a forked child. Destroy it with no NoFork held.
class PrivateFd {
 public:
  PrivateFd() = default;
  /// Calls `open` under a NoFork, so that no child has the descriptor.
  explicit PrivateFd(const std::function<Fd()>& open);
  PrivateFd(PrivateFd&&) noexcept = default;
  PrivateFd& operator=(PrivateFd&& other) noexcept;
  ~PrivateFd() { Close(); }

  int get() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }

  /// In a child, this mapping of the whole file becomes a private one, which it can read but
  /// through which it cannot harm the parent. It still shows what the parent writes later. Undo it,
  /// with null, before unmapping.
  void CopyToChildren(std::byte* mapping, uint64_t size) const;

 private:
  void Close();

  Fd fd_;
};

}  // namespace mtier::client
