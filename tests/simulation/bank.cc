#include "tests/simulation/bank.h"

#include "common/protocol.h"
#include "tests/simulation/world.h"

namespace mtier::simulation {
namespace {

class SimulatedSegment final : public daemon::Segment {
 public:
  SimulatedSegment(daemon::Bank& bank, uint64_t size) : bank_(bank), size_(size) {
    bank.Count(size);
  }
  ~SimulatedSegment() override { bank_.Uncount(size_); }

  daemon::Handle Export(v1::HandleType) const override {
    Require(!unmapped_at_, "an ended segment is given to nobody");
    return {.bytes = handle_};
  }
  void Seal() override { FailSometimes(); }
  void Store(const daemon::ShareRecord&) override { FailSometimes(); }

  void BeginRelease() override {
    const uint64_t most_ms = world.OneIn(50) ? 6000 : 100;
    unmapped_at_ = world.now + std::chrono::milliseconds(world.Below(most_ms));
  }
  bool InUse() const override { return unmapped_at_ && world.now < *unmapped_at_; }

 private:
  static void FailSometimes() {
    if (world.Fault(8, "failed publications")) Fail(Code::kDataLoss, "the drive failed");
  }

  daemon::Bank& bank_;
  const uint64_t size_;
  const std::string handle_ = std::to_string(world.random());
  std::optional<Deadline> unmapped_at_;
};

}  // namespace

SimulatedBank::SimulatedBank(v1::BankKind kind, uint64_t granularity,
                             std::function<void(const daemon::Identity&, uint64_t)> creating)
    : facts_{.kind = kind,
             .most_capacity = kMaxBytes,
             .granularity = granularity,
             .handle_types = {v1::HANDLE_TYPE_TICKET}},
      creating_(std::move(creating)) {}

void SimulatedBank::Keep(daemon::ShareRecord record, uint64_t size, bool transient) {
  kept_.push_back({.segment = std::make_shared<SimulatedSegment>(*this, size),
                   .record = std::move(record),
                   .size = size,
                   .transient = transient});
}

std::unique_ptr<daemon::Segment> SimulatedBank::Create(uint64_t size,
                                                       const daemon::SegmentRequest& request) {
  creating_(request.call.client, size);
  if (world.Fault(40, "shortages of the machine")) Fail(Code::kOutOfMemory, "the machine is short");
  return std::make_unique<SimulatedSegment>(*this, size);
}

}  // namespace mtier::simulation
