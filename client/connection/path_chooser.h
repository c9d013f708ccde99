// Which way a link's data connections go, and how long UCX is given when it does not get through.
#pragma once

#include <map>
#include <optional>

#include "client/connection/agent_socket.h"

namespace mtier::client {

/// Not thread-safe.
class PathChooser {
 public:
  /// `agent` is its address.
  explicit PathChooser(std::string agent) : agent_(std::move(agent)) {}

  Path For(const v1::Ticket& ticket) const;
  bool HasWorked(Path path) const {
    return records_.contains(path) && records_.at(path).has_worked;
  }

  void NoteSuccess(Path path) { records_[path] = {.has_worked = true}; }
  /// Of a try that started at `began`. Throws Failure if neither it nor TCP is to be tried again.
  void NoteFailure(Path path, const Failure& failure, Deadline began,
                   std::chrono::milliseconds grace);

  /// Why "auto" has become TCP, or "".
  const std::string& fallback() const { return fallback_; }

 private:
  struct Try {
    Deadline began, ended;
  };
  struct Record {
    bool has_worked = false;
    std::optional<Try> first_failure;  // since it last worked
  };

  const std::string agent_;
  std::map<Path, Record> records_;
  std::string fallback_;
};

}  // namespace mtier::client
