#include "tests/simulation/world.h"

#include <fmt/core.h>

#include <cstdlib>

namespace mtier::simulation {

World world;

void Violated(std::string_view invariant) {
  fmt::print(stderr, "violated: {}\nReplay it with: simulation {} {}\n", invariant, world.step + 1,
             world.seed);
  std::_Exit(1);
}

// The linker puts this in the place of steady_clock::now.
// NOLINTNEXTLINE(misc-use-internal-linkage)
Deadline SimulatedNow() asm("__wrap__ZNSt6chrono3_V212steady_clock3nowEv");
Deadline SimulatedNow() {
  Require(++world.looks_at_the_clock < 100'000, "every waiter finishes");
  return world.now;
}

}  // namespace mtier::simulation
