// A client: a real arena, a model of its connection, and a list of the blocks that it should have.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "client/arena/arena.h"
#include "tests/simulation/node.h"

namespace mtier::simulation {

class Process final : client::Supplier {
 public:
  Process(Node& node, UserId user);
  /// It is killed.
  ~Process() override;

  /// Does one thing, unless it is stopped.
  void Step();
  void Check();

  bool stopped = false;

 private:
  class Memory;
  class Work;

  struct Block {
    client::BlockId id = 0;
    client::Arena::Location place;
    std::shared_ptr<Work> work;  // once it is freed, what may still touch it
  };

  bool Present() override { return node_.running(); }
  uint64_t Epoch() override;
  std::vector<Bank> FindBank(std::string_view text, int device) override;
  Delivery Deliver(const Order& order) override;

  bool connected() const { return node_.running() && boot_ == node_.boot(); }
  Bank Describe(Place bank) const;
  bool Answer(const std::vector<BankId>& banks);
  void Release(LeaseId lease, const client::Segment& segment);

  void Allocate(bool dedicated);
  void Keep(client::BlockId id, uint64_t size);
  void Free();
  void Publish();
  void Attach();
  void RetryReleases();

  Node& node_;
  const UserId user_;
  uint64_t boot_ = 0;  // of the run that it last met
  ClientId client_ = 0;
  LeaseId last_lease_ = 0;
  std::map<LeaseId, Holding> held_;
  std::set<LeaseId> unreleased_;  // whose grant or release was lost on the way
  std::set<uint64_t> published_;  // transient versions
  std::vector<Block> live_;
  std::vector<Block> retiring_;
  bool dying_ = false;
  std::optional<client::Arena> arena_;
};

}  // namespace mtier::simulation
