#include "common/wire/proof.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include "common/random.h"

namespace mtier::wire {
namespace {

std::string Hex(std::string_view bytes) {
  std::string hex;
  for (const unsigned char byte : bytes) hex += fmt::format("{:02x}", byte);
  return hex;
}

// The expected values are those of Python's hmac.new(key, message, "sha256").
TEST(Proof, IsTheHmacThatTheProtocolStates) {
  const std::string agent(kNonceBytes, 'a');
  const std::string caller(kNonceBytes, 'c');
  EXPECT_EQ(Hex(Proof("token", Prover::kCaller, agent, caller)),
            "dee11e84fa21b94895d87baa3eee750e0521d8c6e597c5e1490f667716371003");
  EXPECT_EQ(Hex(Proof("token", Prover::kAgent, agent, caller)),
            "3196f1adf3fb4365005a9af1e44fdcb15e82d3ab0a72c525007ce376ba1d8a93");
  // A key longer than SHA-256's block is hashed first.
  EXPECT_EQ(Hex(Proof(std::string(131, 'k'), Prover::kAgent, agent, caller)),
            "db66a9f9bcd16a9f6d47bc85816115a3eb1743ef615959bf232c66816b0e8a3b");
  EXPECT_EQ(Hex(HolderKey("token", std::string(16, '\0'))),
            "55a20f2330c104791c880b1c8162ca9db804ad3e08c324532ef8f17a74a7d270");
}

TEST(Proof, IsTheSameOnlyIfEveryByteIs) {
  const std::string proof = RandomBytes(32);
  EXPECT_TRUE(SameProof(proof, std::string(proof)));
  EXPECT_FALSE(SameProof(proof, ""));
  EXPECT_FALSE(SameProof(proof.substr(0, 31), proof));
  for (size_t place = 0; place < proof.size(); ++place) {
    std::string other = proof;
    other[place] ^= 1;
    EXPECT_FALSE(SameProof(proof, other)) << place;
  }
}

TEST(Proof, NoncesDoNotRepeat) {
  EXPECT_EQ(RandomBytes(kNonceBytes).size(), kNonceBytes);
  EXPECT_NE(RandomBytes(kNonceBytes), RandomBytes(kNonceBytes));
}

}  // namespace
}  // namespace mtier::wire
