#include "daemon/ledger/shares.h"
#include "daemon/policy/access.h"
#include "daemon/policy/message_budget.h"
#include "daemon/policy/refusal.h"
#include "tests/common/support.h"

namespace mtier::daemon {
namespace {

TEST(Access, AdministratorsAndMembersOfAnAllowedGroupMayUseABank) {
  const Config config = LoadConfig(
      {.config = "/dev/null", .admin_group = "9", .banks = {"allow_groups=5:6, 7,kind=host"}});
  const Access access(config, 100);
  for (const Credentials& who : {Credentials{0}, Credentials{100}, Credentials{1, {2, 9}}}) {
    EXPECT_TRUE(access.Administers(who) && access.Admits(who, 0));
  }
  for (const uint32_t gid : {5, 6, 7}) {
    EXPECT_TRUE(access.Admits({1, {2, gid}}, 0) && !access.Administers({1, {gid}}));
  }
  EXPECT_FALSE(access.Admits({5, {0, 100}}, 0));
}

TEST(Refusal, SuggestsOnlyAResizeThatCanBePastedAndWouldWork) {
  const auto text = [](const std::string& name, uint64_t least, uint64_t most) {
    Refusal refusal(least);
    refusal.Add({.id = 3,
                 .name = name,
                 .least = least,
                 .most_capacity = most,
                 .account = {{16 * kGiB}, 1, 15 * kGiB}});
    return refusal.Text();
  };
  EXPECT_TRUE(text("ram", 2 * kGiB, 64 * kGiB).ends_with("or run: mtierctl resize ram 24GiB"));
  EXPECT_TRUE(text("ram", 20 * kGiB, 64 * kGiB).ends_with("resize ram 35GiB"));
  EXPECT_TRUE(text("a;b", 2 * kGiB, 20 * kGiB + 1).ends_with("resize 3 20GiB"));
  EXPECT_TRUE(text("ram", 2 * kGiB, 16 * kGiB).ends_with("or set overflow on the bank"));
}

TEST(MessageBudget, OneClientCannotTakeItAllAndSmallMessagesNeverWait) {
  MessageBudget budget(3 * kMiB, 2 * kMiB);
  const auto take = [&](ClientId client, uint64_t bytes) {
    return std::make_unique<MessageBudget::Reservation>(budget, CallContext{{.id = client}}, bytes,
                                                        Clock::now());
  };
  auto first = take(1, 2 * kMiB);
  EXPECT_TRUE(test::Fails([&] { take(1, kMiB); }, Code::kUnavailable, {"busy with 2.0 MiB"}));
  const auto second = take(2, kMiB);
  EXPECT_TRUE(test::Fails([&] { take(3, kMiB); }, Code::kUnavailable, {"busy with 3.0 MiB"}));
  EXPECT_NO_THROW(take(1, MessageBudget::kSmallBytes));
  first.reset();
  EXPECT_NO_THROW(take(3, 2 * kMiB));
}

TEST(Shares, ARestoredTransientOneEndsUnlessItsOwnPublisherComesBack) {
  Ledger ledger;
  ledger.AddBank({kGiB}, 1);
  Shares shares(ledger, {});
  const auto restore = [&](const std::string& name, uint64_t version) {
    Shares::Terms terms = {.transient = true, .id = {7, version}};
    terms.key = {7, name};
    terms.manifest = std::make_shared<std::string>();
    return shares.Restore(terms, 0, 1);
  };
  const SegmentId reclaimed = restore("a", 1);
  const SegmentId forgotten = restore("b", 2);
  shares.Readopt(1, {7, 1});
  shares.Readopt(2, {8, 2});
  EXPECT_EQ(shares.StopAwaiting(), Shares::Ended{forgotten});
  EXPECT_TRUE(shares.Consistent());
  EXPECT_EQ(shares.Disconnect(1), Shares::Ended{reclaimed});
}

TEST(Shares, AtTheirLimitsOnlyAnUnreadVersionCanBeReplaced) {
  Ledger ledger;
  ledger.AddBank({kGiB}, 1);
  Shares shares(ledger, {.versions = 2, .manifest_bytes = 10});
  const auto publish = [&](const std::string& name, size_t bytes) {
    const ShareKey key{0, name};
    shares.Claim({key, std::make_shared<std::string>(bytes, 'm')});
    ledger.Lease({1, 0}, 1, 0, 1);
    return shares.Commit(key, ledger.Share(1, 1), 1).size();
  };
  EXPECT_EQ(publish("a", 8), 0);
  EXPECT_TRUE(test::Fails([&] { publish("b", 3); }, Code::kOutOfMemory, {"3 B", "10 B", "8 B"}));
  EXPECT_EQ(publish("b", 2), 0);
  EXPECT_TRUE(test::Fails([&] { publish("c", 0); }, Code::kOutOfMemory, {"limit of 2 shares"}));
  EXPECT_EQ(publish("a", 8), 1);
  shares.Hold(2, 1, shares.Find({0, "a"}).value_or(0));
  EXPECT_TRUE(test::Fails([&] { publish("a", 0); }, Code::kOutOfMemory, {"limit of 2 shares"}));
  EXPECT_TRUE(shares.Consistent());
}

}  // namespace
}  // namespace mtier::daemon
