// What every engine promises on every kind of bank. A new kind joins with a line in
// contract_test.cc.
#pragma once

#include <tuple>

#include "tests/client/memory.h"

namespace mtier::test {

struct BankKind {
  const char* name;
  const char* spec;
  bool addressable;
};

inline void PrintTo(const BankKind& kind, std::ostream* out) { *out << kind.name; }

/// The parameters are where the caller's memory is, and the bank.
class Contract : public testing::TestWithParam<std::tuple<int, BankKind>> {
 protected:
  ~Contract() override {
    client_.reset();
    EXPECT_TRUE(Eventually([&] { return daemon_.LeasedBytes() == 0; }));
  }

  Block Allocate(uint64_t size) { return client_->Allocate(size, {}, device_); }

  const int device_ = std::get<0>(GetParam());
  const BankKind bank_ = std::get<1>(GetParam());
  [[maybe_unused]] DriverAudit audit_;
  Daemon daemon_{{bank_.spec}};
  std::optional<Client> client_ = daemon_.Connect();
};

}  // namespace mtier::test
