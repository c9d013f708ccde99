// A bank with no memory behind it. It counts what exists, fails now and then, and has segments that
// stay mapped for a while after they have ended.
#pragma once

#include <functional>

#include "daemon/banks/bank.h"

namespace mtier::simulation {

class SimulatedBank final : public daemon::Bank {
 public:
  /// `creating` is told of each segment that the service asks for.
  SimulatedBank(v1::BankKind kind, uint64_t granularity,
                std::function<void(const daemon::Identity&, uint64_t size)> creating);

  /// Has Recover find a share, as if an earlier run had stored it.
  void Keep(daemon::ShareRecord record, uint64_t size, bool transient);
  /// Of the segments that exist, its own and inherited ones.
  uint64_t bytes() const { return bytes_; }

  const daemon::BankFacts& facts() const override { return facts_; }
  void Start() override {}
  std::vector<daemon::StoredShare> Recover() override { return std::move(kept_); }
  bool ReachableFrom(const std::string&) const override { return true; }
  std::unique_ptr<daemon::Segment> Create(uint64_t size, const daemon::SegmentRequest&) override;
  uint64_t Measure(const daemon::Setting& size) const override { return size.Size(std::nullopt); }
  void Count(uint64_t size) override { bytes_ += size; }
  void Uncount(uint64_t size) override { bytes_ -= size; }
  void Describe(v1::Bank&) const override {}

 private:
  daemon::BankFacts facts_;
  std::function<void(const daemon::Identity&, uint64_t)> creating_;
  uint64_t bytes_ = 0;
  std::vector<daemon::StoredShare> kept_;
};

}  // namespace mtier::simulation
