// What every part of the simulation shares: chance, time, and the verdict.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string_view>

#include "common/clock.h"

namespace mtier::simulation {

struct World {
  uint64_t Below(uint64_t end) { return random() % end; }
  bool OneIn(uint64_t chances) { return Below(chances) == 0; }
  /// Whether to inject a fault of this kind now.
  bool Fault(uint64_t chances, std::string_view kind);
  /// Time passes only here. The arena and the service read it as Clock::now().
  void SleepUntil(Deadline moment) { now = std::max(now, moment); }

  uint64_t seed = 0;
  uint64_t step = 0;
  std::mt19937_64 random;
  Deadline now;
  uint64_t looks_at_the_clock = 0;  // in this step
  std::map<std::string_view, uint64_t> events;
  uint64_t faults = 0;
  /// Runs whenever the service waits, in the place of its other threads and its clients.
  std::function<void()> meanwhile;
};

extern World world;

/// Ends the program, with what replays the failure.
[[noreturn]] void Violated(std::string_view invariant);

inline void Require(bool holds, std::string_view invariant) {
  if (!holds) Violated(invariant);
}

}  // namespace mtier::simulation
