#pragma once

#include <cstdint>
#include <string>

#include "common/clock.h"

namespace mtier::ctl {

/// One line on standard error, if that is a terminal, which is wiped on destruction.
class Progress {
 public:
  explicit Progress(uint64_t total_bytes);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void Advance(uint64_t bytes);

 private:
  std::string Line(size_t width) const;

  bool shown_;
  uint64_t total_;
  uint64_t done_ = 0;
  Clock::time_point start_ = Clock::now();
  Deadline next_draw_ = start_;
};

}  // namespace mtier::ctl
