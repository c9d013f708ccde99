// The poller and the work queue.
#include "client/base/background.h"

#include <gtest/gtest.h>
#include <sys/eventfd.h>

#include "common/fd.h"
#include "tests/client/model_supplier.h"

namespace mtier::client {
namespace {

bool Opens(Transfer& gate) { return gate.Await(Clock::now() + std::chrono::seconds(30)); }

TEST(Background, ABlockedTaskHoldsUpNoOther) {
  Gate held;
  Gate ran;
  BackgroundTask blocked([&] { held.Await(Deadline::max()); });
  BackgroundTask other([&] { ran.Open(); });
  blocked.Schedule();
  EXPECT_TRUE(held.AwaitWaiter());
  other.Schedule();
  EXPECT_TRUE(Opens(ran));
  held.Open();
}

TEST(Background, RequestsDuringARunGiveOneMoreRun) {
  Gate held;
  Gate again;
  int runs = 0;
  BackgroundTask task([&] { ++runs == 1 ? void(held.Await(Deadline::max())) : again.Open(); });
  task.Schedule();
  EXPECT_TRUE(held.AwaitWaiter());
  for (int i = 0; i < 3; ++i) task.Schedule();
  held.Open();
  EXPECT_TRUE(Opens(again));
  task.Stop();
  task.Schedule();
  EXPECT_EQ(runs, 2);
}

TEST(Background, ATaskRunsOnceItsDescriptorIsReadable) {
  const Fd event(eventfd(0, EFD_CLOEXEC));
  Gate ran;
  BackgroundTask task([&] { ran.Open(); });
  task.Schedule(Deadline::max(), event.get());
  EXPECT_FALSE(ran.Await(Clock::now() + std::chrono::milliseconds(15)));
  eventfd_write(event.get(), 1);
  EXPECT_TRUE(Opens(ran));
}

TEST(Background, AnEventThatEndsOutOfOrderIsStillSeen) {
  const auto first = std::make_shared<Gate>();
  const auto second = std::make_shared<Gate>();
  PollUntilTrue({{0, nullptr}, 1}, Urgency::kWorkWaits, [first, second] {
    if (second->ended()) first->Open();
    return first->ended();
  });
  PollUntilTrue({{0, nullptr}, 2}, Urgency::kWorkWaits, [second] {
    second->Open();
    return true;
  });
  EXPECT_TRUE(Opens(*first));
}

TEST(Background, AWatchedEventIsSeenWhileWorkWaitsForAnother) {
  const auto seen = std::make_shared<Gate>();
  PollUntilTrue({{0, nullptr}, 1}, Urgency::kWorkWaits, [seen] { return seen->ended(); });
  PollUntilTrue({{0, nullptr}, 2}, Urgency::kWatched, [seen] {
    seen->Open();
    return true;
  });
  EXPECT_TRUE(Opens(*seen));
}

}  // namespace
}  // namespace mtier::client
