#include "daemon/loop/event_loop.h"

#include "common/failure.h"

namespace mtier::daemon {
namespace {

// sd-event asks epoll again after each handler. If descriptors were level-triggered, every call
// would report all that are still waiting, and a burst from N clients would cost N * N.
constexpr uint32_t kEdgeTriggered = EPOLLIN | EPOLLET;
constexpr uint64_t kTimerAccuracyMicroseconds = 1000;

void CheckLoop(int result, std::string_view action) {
  if (result < 0) FailErrno(-result, action);
}

// Each kind of source has its own arguments, and no handler needs them.
template <typename... Unused>
int CallHandler(sd_event_source* source, Unused...) noexcept {
  (*static_cast<EventLoop::Handler*>(sd_event_source_get_userdata(source)))();
  return 0;
}

int RearmAndCall(sd_event_source* source, int, uint32_t, void*) {
  sd_event_source_set_io_events(source, kEdgeTriggered);
  return CallHandler(source);
}

}  // namespace

void EventLoop::Source::Restart(std::chrono::microseconds delay) const {
  sd_event_source_set_time_relative(source_.get(), delay.count());
  sd_event_source_set_enabled(source_.get(), SD_EVENT_ONESHOT);
}

void EventLoop::Source::Rearm() const {
  sd_event_source_set_io_events(source_.get(), kEdgeTriggered);
}

EventLoop::EventLoop() {
  sd_event* event = nullptr;
  CheckLoop(sd_event_new(&event), "create the event loop");
  event_.reset(event);
}

EventLoop::Source EventLoop::Add(Handler handler, auto add, auto... arguments) {
  auto owned = std::make_unique<Handler>(std::move(handler));
  sd_event_source* added = nullptr;
  CheckLoop(add(event_.get(), &added, arguments..., nullptr), "watch for an event");
  // sd-event frees a source only once its handler has returned.
  sd_event_source_set_userdata(added, owned.release());
  sd_event_source_set_destroy_callback(added, [](void* own) { delete static_cast<Handler*>(own); });
  Source source;
  source.source_.reset(added);
  return source;
}

EventLoop::Source EventLoop::OnReadable(int fd, Handler handler) {
  return Add(std::move(handler), sd_event_add_io, fd, kEdgeTriggered, RearmAndCall);
}

EventLoop::Source EventLoop::OnNewData(int fd, Handler handler) {
  return Add(std::move(handler), sd_event_add_io, fd, kEdgeTriggered,
             sd_event_io_handler_t{CallHandler});
}

EventLoop::Source EventLoop::OnSignal(int signal, Handler handler) {
  return Add(std::move(handler), sd_event_add_signal, signal,
             sd_event_signal_handler_t{CallHandler});
}

EventLoop::Source EventLoop::After(std::chrono::microseconds delay, Handler handler) {
  return Add(std::move(handler), sd_event_add_time_relative, CLOCK_MONOTONIC, delay.count(),
             kTimerAccuracyMicroseconds, sd_event_time_handler_t{CallHandler});
}

void EventLoop::Run() { CheckLoop(sd_event_loop(event_.get()), "wait for events"); }

}  // namespace mtier::daemon
