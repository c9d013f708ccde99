// Forcing is a depth-first walk with an explicit stack. A walk never waits: it marks what it cannot
// finish with the obstacle it met, so that asking again costs nothing until that obstacle is gone.
#include "tests/fake_cuda/work.h"

#include <algorithm>
#include <utility>

#include "tests/fake_cuda/driver.h"

namespace fake_cuda {
namespace {

constexpr int kMostRefusals = 3;

thread_local bool in_callback = false;

bool BehindGate(const Op& op) { return op.obstacle && op.obstacle->closed; }

bool Stuck(const Op& op) {
  return op.claimed || BehindGate(op) || (op.obstacle && op.obstacle->claimed);
}

OpPtr FindObstacle(const OpPtr& op) {
  for (const OpPtr& earlier : op->after) {
    if (!earlier->done) return earlier->claimed ? earlier : earlier->obstacle;
  }
  return op->closed ? op : nullptr;
}

// Runs `op` if the walk finished its ancestors, and gives up the claim either way.
void Settle(const OpPtr& op) {
  op->obstacle = FindObstacle(op);
  if (!op->obstacle) {
    if (op->action) op->action();
    op->action = nullptr;
    op->after.clear();
    op->done = true;
    if (op->backlog != nullptr) op->backlog->erase(op->id);
  }
  op->claimed = false;
  State().progress.notify_all();
}

void Walk(const OpPtr& target) {
  struct Frame {
    OpPtr op;
    size_t next;
  };
  std::vector<Frame> stack;
  const auto visit = [&stack](const OpPtr& op) {
    if (op->done || Stuck(*op)) return;
    op->claimed = true;
    std::shuffle(op->after.begin(), op->after.end(), State().random);
    stack.push_back({op, 0});
  };
  visit(target);
  while (!stack.empty()) {
    Frame& top = stack.back();
    if (top.next < top.op->after.size()) {
      visit(top.op->after[top.next++]);
    } else {
      Settle(top.op);
      stack.pop_back();
    }
  }
}

void Advance(const OpPtr& op) {
  Driver& driver = State();
  if (Stuck(*op)) {
    driver.progress.wait(driver.mutex);
  } else {
    Walk(op);
  }
}

std::vector<OpPtr> Snapshot(const Backlog& backlog) {
  std::vector<OpPtr> ops;
  ops.reserve(backlog.size());
  for (const auto& [id, op] : backlog) ops.push_back(op);
  return ops;
}

}  // namespace

OpPtr Submit(Backlog& backlog, std::vector<OpPtr> after, std::function<void()> action) {
  std::erase_if(after, [](const OpPtr& op) { return !op || op->done; });
  auto op = std::make_shared<Op>();
  op->action = std::move(action);
  op->after = std::move(after);
  op->backlog = &backlog;
  op->id = State().NewId();
  backlog.emplace_hint(backlog.end(), op->id, op);
  return op;
}

void Finish(const OpPtr& op) {
  // The caller's pointer may be a stream's or an event's, which can change while we are unlocked.
  const OpPtr target = op;  // NOLINT(performance-unnecessary-copy-initialization)
  while (target && !target->done && State().fault == CUDA_SUCCESS) Advance(target);
}

void FinishAll(const Backlog& backlog) {
  auto all = std::make_shared<Op>();
  all->after = Snapshot(backlog);
  Finish(all);
}

void Drain(const Backlog& backlog) {
  auto ops = Snapshot(backlog);
  std::shuffle(ops.begin(), ops.end(), State().random);
  for (const OpPtr& op : ops) {
    while (!op->done && !BehindGate(*op)) Advance(op);
  }
}

std::function<void()> Callback(void (*function)(void*), void* argument) {
  return [function, argument] {
    Driver& driver = State();
    if (driver.fault != CUDA_SUCCESS) return;
    driver.mutex.unlock();
    in_callback = true;
    function(argument);
    in_callback = false;
    driver.mutex.lock();
  };
}

bool InCallback() { return in_callback; }

bool Poller::Ready(const OpPtr& op) {
  if (!op || op->done) {
    refusals_ = -1;
    return true;
  }
  if (refusals_ < 0) refusals_ = 1 + static_cast<int>(State().random() % kMostRefusals);
  if (refusals_ > 0) {
    --refusals_;
    return false;
  }
  const OpPtr target = op;  // NOLINT(performance-unnecessary-copy-initialization): as in Finish.
  Walk(target);
  if (target->done) refusals_ = -1;
  return target->done;
}

}  // namespace fake_cuda
