// The engine contract: what is copied.
#include "tests/client/contract.h"

namespace mtier::test {
namespace {

const BankKind kBanks[] = {
    {"Host", kHostBank, true},
    {"Disk", "kind=disk,size=128MiB,path={dir}/ssd", false},
    {"DpuTcp", "kind=dpu,{agent},remote_bank=ram,transport=tcp", false},
    {"DpuDisk", "kind=dpu,{agent},remote_bank=ssd,transport=tcp", false},
#ifdef MTIER_TEST_UCX
    {"DpuUcx", "kind=dpu,{agent},remote_bank=ram,transport=ucx,encrypt=false", false},
#endif
#ifdef MTIER_TEST_CUDA
    {"GpuFd", "kind=gpu,device=1,size=64MiB,handle=fd", true},
    {"GpuFabric", "kind=gpu,device=1,size=64MiB,handle=fabric", true},
    {"GpuIpc", "kind=gpu,device=1,size=64MiB,handle=ipc", true},
#endif
};

const int kMemories[] = {
    kHost,
#ifdef MTIER_TEST_CUDA
    0,
#endif
};

std::string Name(const testing::TestParamInfo<Contract::ParamType>& info) {
  const auto& [device, bank] = info.param;
  return std::string(device == kHost ? "HostTo" : "FakeGpuTo") + bank.name;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(Engines, Contract,
                         testing::Combine(testing::ValuesIn(kMemories), testing::ValuesIn(kBanks)),
                         Name);

TEST_P(Contract, RoundTripsEverySizeWaitingOrNot) {
  for (const uint64_t size : std::vector<uint64_t>{1, 4095, 4097, 9 * kMiB + 1}) {
    const Buffer from(device_, Pattern(size, 1));
    const Buffer to(device_, size + 1);
    Block block = Allocate(size);
    block.Write(from.pointer(), from.where());
    block.Read(to.pointer(), to.where());
    EXPECT_TRUE(to.Get() == from.Get() + '-') << size;

    from.Set(Pattern(size, 2));
    const Transfer write = block.WriteAsync(from.pointer(), from.where());
    block.ReadAsync(to.pointer(), to.where()).Wait();
    EXPECT_TRUE(write.WaitFor(kPatience));
    EXPECT_TRUE(to.Get() == from.Get() + '-') << size;
  }
}

TEST_P(Contract, ASpanTouchesOnlyItsOwnBytes) {
  const Block block = Stored(*client_, 10'000, 1);
  const Buffer patch(device_, Pattern(4097, 2));
  const Buffer to(device_, 9'999);
  client_->WriteAsync({block.Span(patch.pointer(), 333, 4097)}, patch.where()).Wait();
  client_->ReadAsync({block.Span(to.pointer(), 1, 9'999)}, to.where()).Wait();
  EXPECT_TRUE(to.Get() == Pattern(10'000, 1).replace(333, 4097, patch.Get()).substr(1));
}

TEST_P(Contract, ABatchSpansBlocksAndSegments) {
  constexpr uint64_t kTotal = 20 * kMiB;
  const Buffer from(device_, Pattern(kTotal, 1));
  const Buffer to(device_, kTotal);
  std::vector<Block> blocks;
  std::vector<mtier_span> writes;
  std::vector<mtier_span> reads;
  for (uint64_t at = 0, size = 0; at < kTotal; at += size, size = size * 3 / 2 + 1) {
    const Block& block = blocks.emplace_back(Allocate(std::min(size, kTotal - at)));
    const uint64_t half = block.size() / 2;
    writes.push_back(block.Span(from.pointer() + at));
    reads.push_back(block.Span(to.pointer() + at, 0, half));
    reads.push_back(block.Span(to.pointer() + at + half, half, block.size() - half));
  }
  const Transfer write = client_->WriteAsync(writes, from.where());
  client_->ReadAsync(reads, to.where()).Wait();
  EXPECT_GT(client_->Usage().leases_taken, 1U);
  EXPECT_TRUE(to.Holds(1));
}

TEST_P(Contract, ABatchWithOneBadSpanCopiesNothing) {
  const Block block = Stored(*client_, 100, 1);
  const Buffer from(device_, 200);
  for (const mtier_span& bad : {block.Span(from.pointer(), 50, 51), block.Span(nullptr, 50, 1),
                                block.Span(from.pointer(), UINT64_MAX, 2),
                                mtier_span{block.id() + 1, 0, from.pointer(), 1}}) {
    const std::vector<mtier_span> spans = {block.Span(from.pointer(), 0, 50), bad};
    EXPECT_TRUE(
        Gives([&] { client_->WriteAsync(spans, from.where()).Wait(); }, MTIER_INVALID_ARGUMENT));
  }
  client_->WriteAsync({}, from.where()).Wait();
  EXPECT_TRUE(Holds(block, 1));
}

}  // namespace mtier::test
