// The engine contract: when it is copied. The fake driver's streams hold the work back.
#include "tests/client/contract.h"

namespace mtier::test {
namespace {

constexpr uint64_t kSize = 4097;

}  // namespace

TEST_P(Contract, ATransferFollowsEachOfItsStreams) {
  for (const int held : {0, 1}) {
    const Buffer from(device_, kSize);
    Block block = Allocate(kSize);
    Stream streams[] = {Stream(0), Stream(1)};
    streams[held].Hold();
    streams[held].Launch([&] { from.Set(Pattern(kSize, 1)); });
    Where where = from.where();
    where.after = {streams[0].get(), streams[1].get()};
    const Transfer write = block.WriteAsync(from.pointer(), where);
    EXPECT_FALSE(write.WaitFor(kGlance));
    streams[held].Open();
    write.Wait();
    EXPECT_TRUE(Holds(block, 1));
  }
}

TEST_P(Contract, ATimeOutIsNotAnEnd) {
  const Block block = Stored(*client_, kSize, 1);
  const Buffer to(device_, kSize);
  Stream stream;
  stream.Hold();
  const Transfer read = block.ReadAsync(to.pointer(), stream.Before(to));
  EXPECT_FALSE(read.Ready());
  EXPECT_FALSE(read.WaitFor(kGlance));
  EXPECT_FALSE(to.Holds(1));
  stream.Open();
  EXPECT_TRUE(read.WaitFor(kPatience));
  EXPECT_TRUE(read.Ready());
  EXPECT_TRUE(to.Holds(1));
}

TEST_P(Contract, ACallbackComesOnceAtTheEnd) {
  const Block block = Stored(*client_, kSize, 1);
  const Buffer to(device_, kSize);
  Stream stream;
  stream.Hold();
  Callback callback;
  callback.Follow(block.ReadAsync(to.pointer(), stream.Before(to)));  // and its handle is released
  EXPECT_FALSE(callback.Came(kGlance));
  stream.Open();
  ASSERT_TRUE(callback.Came(kPatience));
  EXPECT_TRUE(to.Holds(1));
  EXPECT_EQ(callback.status, MTIER_OK);
  EXPECT_NE(callback.thread, std::this_thread::get_id());
}

TEST_P(Contract, ACallbackGetsTheFailure) {
  Block block = Allocate(kSize);
  const Buffer from(device_, kSize);
  Stream stream;
  stream.Hold();
  const Transfer write = block.WriteAsync(from.pointer(), stream.Before(from));
  Callback before;
  before.Follow(write);
  fake_cuda_fail("cuEventQuery", CUDA_ERROR_LAUNCH_FAILED, 0, 1);
  ASSERT_TRUE(before.Came(kPatience));
  EXPECT_TRUE(Gives([&] { write.Wait(); }, before.status, before.message));
  EXPECT_NE(before.message.find("the GPU has failed"), std::string::npos);
  Callback after;
  after.Follow(write);
  EXPECT_EQ(after.thread, std::this_thread::get_id());
  EXPECT_EQ(after.status, before.status);
}

TEST_P(Contract, AHeldTransferHoldsUpNoOtherNorItsCallback) {
  Block held = Allocate(kSize);
  Block other = Allocate(kMiB);
  const Buffer from(device_, kMiB);
  Stream streams[2];
  streams[0].Hold();
  Callback callbacks[2];
  callbacks[0].Follow(held.WriteAsync(from.pointer(), streams[0].Before(from)));
  callbacks[1].Follow(other.WriteAsync(from.pointer(), streams[1].Before(from)));
  EXPECT_TRUE(callbacks[1].Came(kPatience));
  EXPECT_FALSE(callbacks[0].Came(0s));
  streams[0].Open();
  EXPECT_TRUE(callbacks[0].Came(kPatience));
}

TEST_P(Contract, ATransferFollowsTheBlocksEarlierOnesWhereverTheyRun) {
  for (const int later_device : {kHost, 0, 1}) {
    for (const int kind : {0, 1, 2, 3}) {
      const bool first_writes = kind / 2 == 1;
      const bool later_writes = kind % 2 == 1;
      SCOPED_TRACE(fmt::format("{} then {} on {}", first_writes, later_writes, later_device));
      Block block = Stored(*client_, kSize, 0);
      const Buffer first(device_, Pattern(kSize, 1));
      const Buffer later(later_device, Pattern(kSize, 2));
      Stream stream;
      stream.Hold();
      const Transfer held = first_writes ? block.WriteAsync(first.pointer(), stream.Before(first))
                                         : block.ReadAsync(first.pointer(), stream.Before(first));
      auto follower = InBackground([&] {
        if (later_writes) return block.Write(later.pointer(), later.where());
        block.Read(later.pointer(), later.where());
      });
      EXPECT_TRUE(StillRuns(follower));
      stream.Open();
      follower.get();
      held.Wait();
      const uint64_t between = first_writes ? 1 : 0;
      const uint64_t last = later_writes ? 2 : between;
      EXPECT_TRUE(first.Holds(between));
      EXPECT_TRUE(later.Holds(last));
      EXPECT_TRUE(Holds(block, last));
    }
  }
}

TEST_P(Contract, ABatchFollowsTheEarlierTransfersOfAllItsBlocks) {
  for (const int held : {0, 1}) {
    Block blocks[] = {Allocate(kSize), Allocate(kSize)};
    const Buffer from(device_, Pattern(kSize, held));
    const Buffer to(device_, 2 * kSize);
    Stream streams[2];
    streams[held].Hold();
    const Transfer writes[] = {blocks[0].WriteAsync(from.pointer(), streams[0].Before(from)),
                               blocks[1].WriteAsync(from.pointer(), streams[1].Before(from))};
    const Transfer read = client_->ReadAsync(
        {blocks[0].Span(to.pointer()), blocks[1].Span(to.pointer() + kSize)}, to.where());
    EXPECT_FALSE(read.WaitFor(kGlance));
    streams[held].Open();
    read.Wait();
    EXPECT_TRUE(to.Get() == from.Get() + from.Get());
  }
}

TEST_P(Contract, AStreamFollowsATransferThatPrecedesIt) {
  const Block block = Stored(*client_, kSize, 1);
  const Buffer to(device_, kSize);
  bool seen = false;
  Stream consumer(1);
  Stream producer;
  producer.Hold();
  const Transfer read = block.ReadAsync(to.pointer(), producer.Before(to));
  auto call = InBackground([&] { read.Precede(consumer.get()); });
  if (device_ == kHost || !bank_.addressable) {
    EXPECT_TRUE(StillRuns(call));
  } else {
    EXPECT_EQ(call.wait_for(kPatience), std::future_status::ready);
  }
  producer.Open();
  call.get();
  consumer.Launch([&] { seen = to.Holds(1); });
  consumer.Finish();
  EXPECT_TRUE(seen);
}

TEST_P(Contract, ABlockFreedUnderATransferIsNotReused) {
  Block block = Stored(*client_, kSize, 1);
  const Buffer to(device_, kSize);
  Stream stream;
  stream.Hold();
  const Transfer read = block.ReadAsync(to.pointer(), stream.Before(to));
  block.Free();
  Block next = Allocate(kSize);
  const Buffer from(1, Pattern(kSize, 2));
  next.Write(from.pointer(), from.where());
  stream.Open();
  read.Wait();
  EXPECT_TRUE(to.Holds(1));
  next.Free();
  client_->Trim();
  EXPECT_EQ(client_->Usage().leased_bytes, 0U);
}

TEST_P(Contract, ABlockFreedAfterAStreamKeepsItsViewUntilThen) {
  Block block = Stored(*client_, kSize, 1);
  if (!bank_.addressable) {
    EXPECT_TRUE(Gives([&] { block.View(0); }, MTIER_INVALID_ARGUMENT, "no address"));
    return;
  }
  const Buffer to(0, kSize);
  const Stream idle;
  Stream stream;
  stream.Hold();
  EXPECT_OK(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to.pointer()),
                          reinterpret_cast<CUdeviceptr>(block.View(0)), kSize, stream.handle()));
  block.Free({idle.get(), stream.get()});
  const Block next = Stored(*client_, kSize, 2);
  stream.Open();
  stream.Finish();
  EXPECT_TRUE(to.Holds(1));
}

TEST_P(Contract, SubmissionsDoNotWaitForAHeldEngine) {
#ifdef MTIER_SANITIZED
  constexpr uint64_t kCount = 1'500;  // or this takes longer than all the other tests together
#else
  constexpr uint64_t kCount = 15'000;
#endif
  constexpr uint64_t kEach = 16;
  const Buffer from(device_, Pattern(kCount * kEach, 1));
  const Buffer to(device_, kCount * kEach);
  std::vector<Block> blocks;
  std::vector<mtier_span> reads;
  Stream stream;
  stream.Hold();
  for (uint64_t at = 0; at < kCount * kEach; at += kEach) {
    Block& block = blocks.emplace_back(Allocate(kEach));
    ASSERT_FALSE(block.WriteAsync(from.pointer() + at, stream.Before(from)).Ready());
    reads.push_back(block.Span(to.pointer() + at));
  }
  stream.Open();
  fake_cuda_drain();  // or each fence is polled several times, which crawls on a loaded machine
  client_->ReadAsync(reads, to.where()).Wait();
  EXPECT_TRUE(to.Holds(1));
}

TEST_P(Contract, AFailedWriteGivesDataLossUntilTheBlockIsRewritten) {
  Block block = Allocate(kSize);
  const Block bystander = Stored(*client_, kSize, 3);
  const Buffer buffer(device_, Pattern(kSize, 1));
  const Buffer queued(kHost, kSize);
  Stream stream;
  stream.Hold();
  const Transfer write = block.WriteAsync(buffer.pointer(), stream.Before(buffer));
  const Transfer read = block.ReadAsync(queued.pointer());
  fake_cuda_fail("cuEventQuery", CUDA_ERROR_LAUNCH_FAILED, 0, 1);
  EXPECT_THROW(write.Wait(), Error);
  EXPECT_TRUE(Gives([&] { read.Wait(); }, MTIER_DATA_LOSS));
  stream.Open();
  fake_cuda_drain();

  const auto write_part = [&] {
    client_->WriteAsync({block.Span(buffer.pointer(), 0, 1)}, buffer.where()).Wait();
  };
  EXPECT_TRUE(Gives(write_part, MTIER_DATA_LOSS));
  EXPECT_TRUE(Gives([&] { block.Read(buffer.pointer(), buffer.where()); }, MTIER_DATA_LOSS));
  EXPECT_TRUE(Holds(bystander, 3));
  block.Write(buffer.pointer(), buffer.where());
  EXPECT_TRUE(Holds(block, 1));
}

TEST_P(Contract, TransfersOutliveADisconnect) {
  for (const bool freed : {false, true}) {
    client_ = daemon_.Connect();
    const Buffer to(device_, kSize);
    Stream stream;
    stream.Hold();
    // Not a Block, which would keep the client.
    mtier_block id = 0;
    ASSERT_EQ(mtier_allocate(client_->get(), nullptr, kSize, nullptr, &id, nullptr), MTIER_OK);
    std::string from = Pattern(kSize, 1);
    client_->WriteAsync({{id, 0, from.data(), kSize}}).Wait();
    const Transfer read = client_->ReadAsync({{id, 0, to.pointer(), kSize}}, stream.Before(to));
    EXPECT_TRUE(!freed || mtier_free(client_->get(), id, nullptr, 0) == MTIER_OK);
    client_.reset();
    EXPECT_FALSE(read.WaitFor(kGlance));
    EXPECT_GT(daemon_.LeasedBytes(), 0U);
    stream.Open();
    read.Wait();
    EXPECT_TRUE(to.Holds(1));
    EXPECT_TRUE(Eventually([&] { return daemon_.LeasedBytes() == 0; }));
  }
}

}  // namespace mtier::test
