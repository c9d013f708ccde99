// pthread_cond_clockwait, for a build against a glibc before 2.30. cmake/OldHeaders.cmake puts this
// before every file. Without it, libstdc++ converts each deadline to the wall clock, where
// Deadline::max() overflows into the past, and the waiter spins with the mutex held.
#pragma once

#include <pthread.h>

#include <ctime>

#define _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT 1

/// Null unless the machine's glibc is newer than the build's.
[[gnu::weak]] int GlibcCondClockwait(pthread_cond_t*, pthread_mutex_t*, clockid_t,
                                     const timespec*) __asm__("pthread_cond_clockwait");

/// It may time out early, which libstdc++ takes for a spurious wake-up.
inline int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                                  clockid_t clock, const timespec* deadline) {
  if (GlibcCondClockwait != nullptr) return GlibcCondClockwait(condition, mutex, clock, deadline);

  constexpr long kSecond = 1'000'000'000;
  constexpr long kMostSeconds = 3600;
  timespec now{};
  timespec wall{};
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &wall);
  const long seconds = deadline->tv_sec - now.tv_sec;
  if (seconds > kMostSeconds) {
    wall.tv_sec += kMostSeconds;
  } else if (seconds >= 0) {
    const long end =
        (wall.tv_sec + seconds) * kSecond + wall.tv_nsec + deadline->tv_nsec - now.tv_nsec;
    wall = {end / kSecond, end % kSecond};
  }
  return pthread_cond_timedwait(condition, mutex, &wall);
}
