#include "daemon/loop/event_loop.h"

#include <sys/epoll.h>

#include <array>
#include <cerrno>

#include "common/failure.h"

namespace mtier::daemon {

EventLoop::Watch::Watch(EventLoop& loop, int fd, std::function<void()> handler)
    : loop_(loop), fd_(fd), id_(++loop.last_id_) {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = id_}};
  if (epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    FailErrno(errno, "watch a descriptor");
  }
  loop_.handlers_[id_] = std::move(handler);
}

EventLoop::Watch::~Watch() {
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  loop_.handlers_.erase(id_);
}

void EventLoop::Watch::SetStuck(bool stuck) {
  if (std::exchange(stuck_, stuck) == stuck) return;
  epoll_event event{.events = stuck ? EPOLLIN | EPOLLET : uint32_t{EPOLLIN}, .data = {.u64 = id_}};
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_MOD, fd_, &event);
}

EventLoop::EventLoop() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) FailErrno(errno, "create an epoll instance");
}

void EventLoop::Run() {
  std::array<epoll_event, 64> events{};
  while (!stopping_) {
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), -1);
    if (count < 0 && errno != EINTR) FailErrno(errno, "wait for events");
    for (int i = 0; i < count; ++i) {
      const uint64_t key = events.at(i).data.u64;  // a copy, since the event is packed
      const auto found = handlers_.find(key);
      if (found == handlers_.end()) continue;
      const std::function<void()> handler = found->second;  // it may erase itself
      handler();
    }
  }
}

}  // namespace mtier::daemon
