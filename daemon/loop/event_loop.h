// sd-event, with C++ handlers. One thread uses it.
#pragma once

#include <systemd/sd-event.h>

#include <chrono>
#include <functional>
#include <memory>

namespace mtier::daemon {

class EventLoop {
 public:
  /// Must not throw. It may destroy any Source, its own included.
  using Handler = std::function<void()>;

  /// Its handler is called for as long as this lives.
  class Source {
   public:
    void Reset() { source_.reset(); }
    /// For a timer: calls the handler once more, after `delay`.
    void Restart(std::chrono::microseconds delay) const;
    /// For OnNewData: calls the handler again if data is left.
    void Rearm() const;

   private:
    friend class EventLoop;
    std::unique_ptr<sd_event_source, decltype(&sd_event_source_unref)> source_{
        nullptr, sd_event_source_unref};
  };

  EventLoop();

  /// Calls the handler for as long as data is left. `fd` outlives the Source.
  [[nodiscard]] Source OnReadable(int fd, Handler handler);
  /// Calls the handler when data arrives, and not for what it has left unread.
  [[nodiscard]] Source OnNewData(int fd, Handler handler);
  /// `signal` must be blocked in every thread.
  [[nodiscard]] Source OnSignal(int signal, Handler handler);
  /// Calls the handler once.
  [[nodiscard]] Source After(std::chrono::microseconds delay, Handler handler);

  void Run();
  /// Makes Run return, for good.
  void Stop() { sd_event_exit(event_.get(), 0); }

 private:
  /// `add` is one of sd_event_add_*, and `arguments` are its own, up to the callback.
  Source Add(Handler handler, auto add, auto... arguments);

  std::unique_ptr<sd_event, decltype(&sd_event_unref)> event_{nullptr, sd_event_unref};
};

}  // namespace mtier::daemon
