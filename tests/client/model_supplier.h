// The daemon and a transfer, as the arena sees them, with the test in control.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "client/arena/supplier.h"
#include "common/sizes.h"

namespace mtier::client {

/// Work that ends when the test says so.
class Gate final : public Transfer {
 public:
  bool Await(Deadline deadline) override {
    if (Clock::now() < deadline) awaited_.MarkEnded();
    return Transfer::Await(deadline);
  }

  void Open() { MarkEnded(); }
  /// False if nobody comes to wait.
  bool AwaitWaiter() { return awaited_.Await(Clock::now() + std::chrono::seconds(30)); }

 private:
  Transfer awaited_;
};

/// Bank 0, "fast", overflows to bank 1, "slow". Its segments have no memory.
class ModelSupplier final : public Supplier {
 public:
  std::array<uint64_t, 2> capacity = {64 * kMiB, 0};
  std::array<std::atomic<uint64_t>, 2> leased{};
  std::atomic<int> orders = 0;
  std::function<void()> before_release = [] {};

  std::atomic<uint64_t> epoch = 1;
  /// As with handle=ipc: segments are lost when the epoch rises.
  bool mortal = false;

  uint64_t Epoch() override { return epoch; }

  std::vector<Bank> FindBank(std::string_view text, int) override {
    if (text == "slow") return {{1, 0, "slow"}};
    return {{0, 0, "fast"}, {1, 0, "slow"}};
  }

  Delivery Deliver(const Order& order) override {
    ++orders;
    for (uint32_t bank = order.bank_id; bank <= order.bank_id + order.overflow_limit; ++bank) {
      const uint64_t size = std::min(std::max(order.least_bytes, order.preferred_bytes),
                                     capacity.at(bank) - leased.at(bank));
      if (size >= order.least_bytes) return {bank, std::make_unique<Leased>(*this, bank, size)};
    }
    Fail(Code::kOutOfMemory, "the model is full");
  }

 private:
  class OfThisEpoch final : public Lease {
   public:
    explicit OfThisEpoch(const ModelSupplier& model) : model_(model) {}
    DaemonWatch Watch() const override {
      return [&epoch = model_.epoch, born = model_.epoch.load()] { return epoch == born; };
    }

   private:
    const ModelSupplier& model_;
  };

  class Leased final : public Segment {
   public:
    Leased(ModelSupplier& model, uint32_t bank, uint64_t size)
        : Segment(std::make_shared<OfThisEpoch>(model), size), model_(model), bank_(bank) {
      if (model.mortal) EndsWithDaemon();
      model_.leased.at(bank_) += size;
    }
    ~Leased() override {
      model_.before_release();
      model_.leased[bank_] -= size();
    }
    Extent GpuExtent(int, uint64_t offset) override { return {offset, size() - offset}; }
    void CopyWithHost(Direction, uint64_t, std::byte*, uint64_t) override {}

   private:
    ModelSupplier& model_;
    const uint32_t bank_;
  };
};

}  // namespace mtier::client
