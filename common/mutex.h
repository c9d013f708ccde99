// Locks that carry Clang's thread-safety annotations. scripts/lint checks them.
#pragma once

#include <mutex>

#ifdef __clang__
#define MTIER_ANNOTATE(what) __attribute__((what))
#else
#define MTIER_ANNOTATE(what)
#endif
#undef GUARDED_BY  // gRPC may bring Abseil's, which means the same
#define GUARDED_BY(mutex) MTIER_ANNOTATE(guarded_by(mutex))
#define REQUIRES(...) MTIER_ANNOTATE(requires_capability(__VA_ARGS__))
#define EXCLUDES(...) MTIER_ANNOTATE(locks_excluded(__VA_ARGS__))

namespace mtier {

/// Wait on one with std::condition_variable_any.
class MTIER_ANNOTATE(capability("mutex")) Mutex {
 public:
  void lock() MTIER_ANNOTATE(acquire_capability()) { mutex_.lock(); }
  void unlock() MTIER_ANNOTATE(release_capability()) { mutex_.unlock(); }
  /// For a lambda that runs under the lock, which Clang cannot see.
  void AssertHeld() const MTIER_ANNOTATE(assert_capability()) {}

 private:
  std::mutex mutex_;
};

/// Holds a mutex for its scope.
class MTIER_ANNOTATE(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) MTIER_ANNOTATE(acquire_capability(mutex)) : mutex_(mutex) {
    mutex_.lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() MTIER_ANNOTATE(release_capability()) { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

/// Lets go of a held mutex for its scope, for slow work.
class MTIER_ANNOTATE(scoped_lockable) MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex) MTIER_ANNOTATE(release_capability(mutex)) : mutex_(mutex) {
    mutex_.unlock();
  }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  ~MutexUnlock() MTIER_ANNOTATE(release_capability()) { mutex_.lock(); }

 private:
  Mutex& mutex_;
};

}  // namespace mtier
