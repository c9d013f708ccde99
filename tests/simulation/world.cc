#include "tests/simulation/world.h"

#include <fmt/core.h>
#include <pthread.h>

#include <cerrno>
#include <cstdlib>

namespace mtier::simulation {

World world;

bool World::Fault(uint64_t chances, std::string_view kind) {
  if (!OneIn(chances)) return false;
  ++events[kind];
  ++faults;
  return true;
}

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

// And this in the place of a condition variable's timed wait.
// NOLINTNEXTLINE(misc-use-internal-linkage)
int SimulatedWait(pthread_cond_t*, pthread_mutex_t* mutex, clockid_t,
                  const timespec* until) asm("__wrap_pthread_cond_clockwait");
int SimulatedWait(pthread_cond_t*, pthread_mutex_t* mutex, clockid_t, const timespec* until) {
  pthread_mutex_unlock(mutex);
  world.meanwhile();
  world.SleepUntil(
      Deadline(std::chrono::seconds(until->tv_sec) + std::chrono::nanoseconds(until->tv_nsec)));
  pthread_mutex_lock(mutex);
  return ETIMEDOUT;
}

}  // namespace mtier::simulation
