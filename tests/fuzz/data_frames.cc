// What comes to an agent. The first byte says whether the rest is raw, or a message to be framed,
// since no fuzzer guesses a checksum.
#include <cstring>

#include "common/checksums.h"
#include "common/sizes.h"
#include "common/wire/frames.h"
#include "daemon/agent/runs.h"
#include "tests/fuzz/target.h"

namespace mtier::fuzz {
namespace {

struct Loop final : wire::Wire {
  void Send(std::initializer_list<std::span<const std::byte>> parts) override {
    for (const auto part : parts)
      bytes.append(reinterpret_cast<const char*>(part.data()), part.size());
  }
  void Receive(std::span<std::byte> part) override {
    if (part.size() > bytes.size()) throw wire::Broken("it closed");
    std::memcpy(part.data(), bytes.data(), part.size());
    bytes.erase(0, part.size());
  }
  bool Await(Deadline) override { return !bytes.empty(); }

  std::string bytes;
};

}  // namespace

void Parse(std::string_view input) {
  constexpr uint64_t kSegment = 64 * kMiB;
  constexpr uint64_t kChunk = 2 * kMiB;
  Loop loop;
  if (TakeByte(input) % 2 == 0) {
    wire::SendFrame(loop, input, {});
  } else {
    loop.bytes = input;
  }
  const auto request = wire::Receive<v1::AgentRequest>(loop);
  const v1::DataRequest& data = request.has_write() ? request.write() : request.read();
  uint64_t left = daemon::agent::TotalOf(data, kChunk);
  Require(left <= kChunk, "a request fits a buffer");
  for (const auto [offset, length] : daemon::agent::RunsOf(data, kSegment)) {
    Require(offset < kSegment && length <= kSegment - offset && length <= left &&
                (offset | length) % kPageBytes == 0,
            "a run is whole pages of its segment and its buffer");
    left -= length;
  }
  Require(left == 0, "the runs are all of the request");
}

}  // namespace mtier::fuzz
