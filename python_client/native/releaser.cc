#include "python_client/native/releaser.h"

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <set>

namespace mtier::python {
namespace {

// Meanwhile a caller that is waiting sees the end itself, and is spared handing over the GIL.
constexpr std::chrono::milliseconds kDelay(1);

struct Releaser {
  // Nobody waits for the GIL while holding this.
  std::mutex mutex;
  std::condition_variable changed;
  std::set<void*> kept;  // each has a reference
  std::set<void*> ended;
  bool busy = false;  // its thread has the GIL, or is about to take it
  bool exiting = false;
  bool has_thread = false;
};

// Never destroyed, since libmtier's threads outlive main. A forked child makes its own.
Releaser* releaser = new Releaser;

// Without the GIL. The transfer may have gone, and another may have its address.
void OnEnd(void* transfer, mtier_status) {
  const std::lock_guard lock(releaser->mutex);
  if (!releaser->kept.contains(transfer)) return;
  if (releaser->ended.empty()) releaser->changed.notify_all();
  releaser->ended.insert(transfer);
}

void AwaitEnded() {
  const GilReleased released;
  std::unique_lock lock(releaser->mutex);
  releaser->busy = false;
  releaser->changed.notify_all();
  const auto due = [] { return !releaser->ended.empty() && !releaser->exiting; };
  while (!releaser->busy) {
    releaser->changed.wait(lock, due);
    releaser->changed.wait_for(lock, kDelay, [] { return false; });
    releaser->busy = due();
  }
}

std::optional<Ref> TakeEnded() {
  const std::lock_guard lock(releaser->mutex);
  if (releaser->ended.empty()) return std::nullopt;
  return Ref(static_cast<Transfer*>(releaser->ended.extract(releaser->ended.begin()).value()));
}

void ReleaseForever() {
  pthread_setname_np(pthread_self(), "mtier-release");
  PyGILState_Ensure();
  while (true) {
    AwaitEnded();
    while (const std::optional<Ref> next = TakeEnded()) {
      try {
        auto& transfer = FromPython<Transfer>(next->get());
        transfer.Note(mtier_transfer_wait(transfer.handle, 0));
      } catch (const PythonError&) {
        PyErr_WriteUnraisable(next->get());
      }
    }
  }
}

// Not one of Python's, which gevent would make a greenlet that never yields.
void StartThread() try {
  const std::lock_guard lock(releaser->mutex);
  if (releaser->has_thread || releaser->exiting) return;
  std::thread(ReleaseForever).detach();
  releaser->has_thread = releaser->busy = true;
} catch (const std::system_error&) {
  return;  // tensors are then let go when their transfers are waited for
}

// A thread that frees a tensor while the interpreter exits would abort the process.
void StopReleasing() {
  const GilReleased released;
  std::unique_lock lock(releaser->mutex);
  releaser->exiting = true;
  releaser->changed.wait(lock, [] { return !releaser->busy; });
}

size_t CountKept() {
  const std::lock_guard lock(releaser->mutex);
  return releaser->kept.size();
}

}  // namespace

void KeepUntilEnded(Transfer& transfer) {
  {
    const std::lock_guard lock(releaser->mutex);
    releaser->kept.insert(&transfer);
    Py_INCREF(&transfer);
  }
  mtier_transfer_then(transfer.handle, OnEnd, &transfer);
  StartThread();
}

void StopKeeping(Transfer& transfer) {
  const std::lock_guard lock(releaser->mutex);
  releaser->ended.erase(&transfer);
  if (releaser->kept.erase(&transfer) != 0) Py_DECREF(&transfer);
}

void AddReleaser(PyObject* module) {
  pthread_atfork(nullptr, nullptr, [] { releaser = new Releaser; });
  AddFunctions(module, {Function<CountKept>("transfers_under_way"),
                        Function<StopReleasing>("stop_releasing")});
}

}  // namespace mtier::python
