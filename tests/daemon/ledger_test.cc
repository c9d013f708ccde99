#include "daemon/ledger/ledger.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "common/sizes.h"
#include "daemon/ledger/shares.h"

namespace mtier::daemon {
namespace {

constexpr uint64_t kPage = 4 * kKiB;
constexpr uint64_t kGpuPage = 2 * kMiB;
constexpr Tenant kTenant = {.client = 1, .user = 1000};

Ledger OneBank(uint64_t capacity, uint64_t granularity) {
  Ledger ledger;
  ledger.AddBank({capacity}, granularity);
  return ledger;
}

// How many pieces one client gets into a bank, asking for segments as libmtier does.
uint64_t PiecesThatFit(const Ledger::Limits& limits, uint64_t granularity, uint64_t piece) {
  Ledger ledger;
  ledger.AddBank(limits, granularity);
  const uint64_t least = RoundUp(piece, 256);
  uint64_t pieces = 0;
  for (LeaseId lease = 1;; ++lease) {
    const uint64_t wish = std::clamp(ledger.account(0).leased / 2, 16 * kMiB, kGiB);
    const uint64_t size = ledger.SizeGrant(kTenant, 0, least, std::max(least, wish));
    if (size == 0) return pieces;
    ledger.Lease(kTenant, lease, 0, size);
    pieces += size / least;
  }
}

TEST(Ledger, ABankOfEqualPiecesIsNineTenthsPayload) {
  for (const uint64_t granularity : {kPage, kGpuPage}) {
    for (const uint64_t mebibytes : {2, 8, 18, 34, 64, 100, 256, 272, 300, 1024, 4096, 81920}) {
      const uint64_t capacity = mebibytes * kMiB;
      for (uint64_t near = 64 * kKiB; near <= capacity / 16; near += near / 200) {
        // One byte past a round size wastes the most.
        for (const uint64_t piece : {near, RoundDown(near - 1, kMiB) + 1, capacity / 16}) {
          if (piece < 64 * kKiB) continue;
          ASSERT_GE(10 * piece * PiecesThatFit({capacity}, granularity, piece), 9 * capacity)
              << "pieces of " << piece << " in " << mebibytes << " MiB, by " << granularity;
        }
      }
    }
  }
}

TEST(Ledger, AQuotaIsFilledToNineTenthsAndNoFurther) {
  constexpr uint64_t kQuota = 272 * kMiB;
  for (const Ledger::Limits limits : {Ledger::Limits{.capacity = 64 * kGiB, .client_quota = kQuota},
                                      Ledger::Limits{.capacity = kGiB, .user_quota = kQuota}}) {
    for (uint64_t piece = 64 * kKiB; piece <= kQuota / 16; piece += piece / 200) {
      const uint64_t payload = piece * PiecesThatFit(limits, kGpuPage, piece);
      ASSERT_GE(10 * payload, 9 * kQuota) << piece;
      ASSERT_LE(payload, kQuota) << piece;
    }
  }
}

TEST(Ledger, PiecesJustOverAPowerOfTwoAreNotDoubled) {
  EXPECT_GE(PiecesThatFit({256 * kMiB}, kPage, 8 * kMiB + 1), 29);
  EXPECT_GE(PiecesThatFit({256 * kMiB}, kGpuPage, 8 * kMiB + 1), 29);
}

TEST(Ledger, ASmallPieceLeavesMostOfTheBankToOthers) {
  EXPECT_EQ(OneBank(64 * kMiB, kPage).SizeGrant(kTenant, 0, 256, kGiB), 8 * kMiB);
  EXPECT_EQ(OneBank(64 * kGiB, kPage).SizeGrant(kTenant, 0, 256, 16 * kMiB), 16 * kMiB);
}

TEST(Ledger, WithNoPreferenceAGrantIsTheLeastThatFits) {
  EXPECT_EQ(OneBank(kGiB, kGpuPage).SizeGrant(kTenant, 0, 2 * kMiB + 1, 0), 4 * kMiB);
}

TEST(Ledger, AnEndedSegmentCountsUntilItIsFreed) {
  Ledger ledger = OneBank(kMiB, kPage);
  const SegmentId segment = ledger.Lease(kTenant, 7, 0, kMiB);
  EXPECT_FALSE(ledger.End(2, 7)) << "lease ids belong to their client";
  EXPECT_EQ(ledger.End(1, 7), segment);
  EXPECT_FALSE(ledger.End(1, 7));
  EXPECT_EQ(ledger.account(0).ending, kMiB);
  ledger.Linger(segment);
  EXPECT_EQ(ledger.account(0).ending, 0);
  EXPECT_EQ(ledger.SizeGrant(kTenant, 0, 1, 1), 0);
  ledger.Free(segment);
  EXPECT_EQ(ledger.SizeGrant(kTenant, 0, kMiB, 0), kMiB);
  EXPECT_EQ(ledger.account(0).peak, kMiB);
}

// Drives a ledger and its shares at random, keeping its own count of each bank.
class History {
 public:
  static constexpr ClientId kClients = 5;

  explicit History(uint64_t seed) : random_(seed) {
    ledger_.AddBank({64 * kMiB}, kPage);
    ledger_.AddBank({256 * kMiB, 128 * kMiB, 192 * kMiB}, kGpuPage);
  }

  void Step() {
    const ClientId client = Below(kClients);
    const LeaseId lease = Below(12);
    const uint64_t action = Below(28);
    if (action >= 20) {
      ShareStep(action - 20, client, lease);
    } else if (action < 9) {
      if (Unused(client, lease)) Lease(client, lease);
    } else if (action < 13) {
      End(client, lease);
    } else if (action == 13) {
      Kill(client);
    } else if (!ended_.empty()) {
      std::swap(ended_[Below(ended_.size())], ended_.back());
      action == 14 ? ledger_.Linger(ended_.back()) : FreeOne();
    }
    ASSERT_TRUE(ledger_.Consistent() && shares_.Consistent());
    for (const BankId bank : {0, 1}) {
      ASSERT_EQ(ledger_.account(bank).leased, leased_[bank]);
    }
  }

  const Ledger& Drain() {
    for (ClientId client = 0; client < kClients; ++client) Kill(client);
    while (!shares_.names().empty())
      Note(shares_.Unpublish(ShareKey(shares_.names().begin()->first)));
    while (!ended_.empty()) FreeOne();
    return ledger_;
  }

 private:
  uint64_t Below(uint64_t bound) { return random_() % bound; }

  static Tenant TenantOf(ClientId client) { return {client, static_cast<UserId>(client % 2)}; }
  bool Unused(ClientId client, LeaseId lease) const {
    return !ledger_.Find(client, lease) && !shares_.FindHold(client, lease);
  }
  void Note(const Shares::Ended& ended) { ended_.insert(ended_.end(), ended.begin(), ended.end()); }

  void ShareStep(uint64_t action, ClientId client, LeaseId lease) {
    const ShareKey key{TenantOf(client).user, std::to_string(Below(3))};
    const std::optional<SegmentId> named = shares_.Find(key);
    if (action < 3) {
      shares_.Claim({.key = key,
                     .manifest = std::make_shared<std::string>(Below(9), 'm'),
                     .transient = Below(2) == 0});
      if (Below(4) == 0) Kill(client);  // while its segment is being sealed
      const std::optional<SegmentId> leased = ledger_.Find(client, lease);
      // Its first attempt could not be stored.
      if (leased && Below(4) == 0) ledger_.Unshare(ledger_.Share(client, lease), client, lease);
      leased ? Note(shares_.Commit(key, ledger_.Share(client, lease), client))
             : shares_.Abandon(key);
      if (leased) {
        ASSERT_EQ(shares_.Find(key), leased);
      }
    } else if (action < 6) {
      if (named && Unused(client, lease)) shares_.Hold(client, lease, *named);
    } else if (action == 6) {
      if (named) Note(shares_.Unpublish(key));
    } else {
      ledger_.SetLimits(0, {(1 + Below(64)) * kMiB});
    }
  }

  void Lease(ClientId client, LeaseId lease) {
    const auto bank = static_cast<BankId>(Below(2));
    const Ledger::Account& account = ledger_.account(bank);
    const uint64_t least = 1 + Below(uint64_t{1} << (8 + Below(20)));
    const uint64_t size = ledger_.SizeGrant(TenantOf(client), bank, least, random_() >> Below(64));
    const Ledger::Usage usage = ledger_.UsageOf(TenantOf(client), bank);
    const auto fits = [&](uint64_t bytes) {
      return leased_[bank] + bytes <= account.capacity &&
             usage.client + bytes <= account.client_quota &&
             usage.user + bytes <= account.user_quota;
    };
    ASSERT_EQ(size > 0, fits(least));
    if (size == 0) return;
    ASSERT_GE(size, least);
    ASSERT_TRUE(fits(size));
    ASSERT_EQ(size % account.granularity, 0);
    ledger_.Lease(TenantOf(client), lease, bank, size);
    leased_[bank] += size;
  }

  void End(ClientId client, LeaseId lease) {
    if (const auto segment = ledger_.End(client, lease)) ended_.push_back(*segment);
    Note(shares_.Release(client, lease));
  }

  void Kill(ClientId client) {
    for (const LeaseId lease : ledger_.LeasesOf(client)) End(client, lease);
    Note(shares_.Disconnect(client));
    ASSERT_EQ(ledger_.LeaseCount(client) + shares_.HoldCount(client), 0);
  }

  void FreeOne() {
    const Ledger::Entry entry = ledger_.entry(ended_.back());
    leased_[entry.bank] -= entry.size;
    ledger_.Free(ended_.back());
    ended_.pop_back();
  }

  std::mt19937_64 random_;
  Ledger ledger_;
  Shares shares_{ledger_, {}};
  std::map<BankId, uint64_t> leased_;
  std::vector<SegmentId> ended_;
};

TEST(Ledger, AnyHistoryAddsUpAndEndsEmpty) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    History history(seed);
    for (int step = 0; step < 2000; ++step) {
      ASSERT_NO_FATAL_FAILURE(history.Step()) << "seed " << seed << ", step " << step;
    }
    const Ledger& ledger = history.Drain();
    for (const BankId bank : {0, 1}) {
      EXPECT_GT(ledger.account(bank).peak, ledger.account(bank).capacity / 2);
      EXPECT_EQ(ledger.account(bank).leased, 0);
      EXPECT_TRUE(ledger.holders(bank).empty());
    }
  }
}

}  // namespace
}  // namespace mtier::daemon
