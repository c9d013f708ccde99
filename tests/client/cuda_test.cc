// How libmtier uses the CUDA driver, here the fake one.
#include "tests/client/memory.h"

namespace mtier::test {
namespace {

using fake_cuda::test::InFreshProcess;

constexpr uint64_t kBlockSize = 4097;

std::string GpuBank(std::string_view handle) {
  return fmt::format("name=hbm,kind=gpu,device=1,size=64MiB,handle={}", handle);
}

class CallCount {
 public:
  explicit CallCount(const char* function) : function_(function) {}
  uint64_t get() const { return fake_cuda_calls(function_) - before_; }

 private:
  const char* function_;
  const uint64_t before_ = fake_cuda_calls(function_);
};

struct Rig {
  explicit Rig(const std::string& bank = kHostBank) : daemon({bank}) {}

  // Writes two blocks from a GPU as one batch, and reads them back by both engines.
  bool RoundTrips(int device, uint64_t size = kBlockSize) {
    const Buffer from(device, Pattern(size, size));
    const Buffer to(device, size);
    const Block a = client.Allocate(size, {}, device);
    const Block b = client.Allocate(size, {}, device);
    client.WriteAsync({a.Span(from.pointer()), b.Span(from.pointer())}, from.where()).Wait();
    a.Read(to.pointer(), to.where());
    return to.Holds(size) && Holds(b, size);
  }

  DriverAudit audit;
  Daemon daemon;
  Client client = daemon.Connect();
};

TEST(Cuda, ASegmentIsRegisteredOnceAndNoCopyIsPageable) {
  Rig rig;
  const CallCount registrations("cuMemHostRegister");
  const uint64_t pageable = fake_cuda_pageable_copies();
  const Block untouched = Stored(rig.client, kBlockSize, 1);
  EXPECT_EQ(registrations.get(), 0U);
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(rig.RoundTrips(i % 2, kBlockSize + i));
  EXPECT_EQ(registrations.get(), 1U);
  EXPECT_TRUE(rig.RoundTrips(0, 12 * kMiB));
  EXPECT_EQ(registrations.get(), rig.client.Usage().leases_taken);
  EXPECT_EQ(fake_cuda_pageable_copies(), pageable);
}

// A kernel reaches host memory only where it is pinned, and at the GPU's own address for it.
TEST(Cuda, ACastWorksOnMemoryPinnedInPartsOrNotAtAll) {
  const std::map<std::string, std::string> machine = {{"FAKE_CUDA_HOST_POINTER", "0"},
                                                      {"FAKE_CUDA_REGISTER_LIMIT", "2097152"}};
  InFreshProcess(machine, [] {
    for (const bool pinned : {true, false}) {
      Rig rig;
      if (!pinned) rig.client.SetLimit(MTIER_WIRED_LIMIT, 0);
      std::string floats = Pattern(10 * kMiB + 4, 1);
      for (uint64_t at = 0; at < floats.size(); at += 4) {
        floats[at] = floats[at + 1] = 0;
        floats[at + 3] &= 0x3F;
      }
      const Buffer from(0, floats);
      const Buffer to(0, floats.size());
      const Where casting = from.where().Casting(MTIER_FLOAT32, MTIER_BFLOAT16);
      Block block = rig.client.Allocate(floats.size() / 2, {}, 0);
      block.Write(from.pointer(), casting);
      block.Read(to.pointer(), casting);
      EXPECT_TRUE(to.Get() == floats);
      EXPECT_EQ(rig.client.Usage().wired_bytes > 0, pinned);
    }
  });
}

TEST(Cuda, WithoutNvrtcACastFailsInTheCall) {
  InFreshProcess({{"MTIER_NVRTC", "/dev/null/libnvrtc.so"}}, [] {
    Rig rig("kind=disk,size=64MiB,path={dir}/ssd");
    const Buffer from(0, 8);
    Block block = rig.client.Allocate(4, {}, 0);
    const Where casting = from.where().Casting(MTIER_FLOAT32, MTIER_BFLOAT16);
    EXPECT_TRUE(Gives([&] { (void)block.WriteAsync(from.pointer(), casting); }, MTIER_UNSUPPORTED,
                      "NVRTC"));
  });
}

TEST(Cuda, ReservingForAGpuRegistersAhead) {
  Rig rig;
  rig.client.Reserve(kMiB, {}, 0);
  const CallCount registrations("cuMemHostRegister");
  EXPECT_TRUE(rig.RoundTrips(0));
  EXPECT_EQ(registrations.get(), 0U);
}

TEST(Cuda, ARefusedRegistrationIsSplit) {
  InFreshProcess({{"FAKE_CUDA_REGISTER_LIMIT", std::to_string(2 * kMiB)}}, [] {
    Rig rig;
    EXPECT_TRUE(rig.RoundTrips(0, 5 * kMiB + 1));
    EXPECT_GE(fake_cuda_live("registrations"), 6U);
    Block block = rig.client.Allocate(5 * kMiB);
    EXPECT_EQ(block.View(0), block.View());
  });
}

TEST(Cuda, MemoryThatTheDriverWillNotPinIsCopiedAllTheSame) {
  for (const char* bank : {kHostBank, "kind=disk,size=64MiB,path={dir}/ssd"}) {
    for (const CUresult refusal : {CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_OPERATING_SYSTEM}) {
      Rig rig(bank);
      fake_cuda_fail("cuMemHostRegister", refusal, 0, UINT64_MAX);
      EXPECT_TRUE(rig.RoundTrips(0));
      EXPECT_EQ(rig.client.Usage().wired_bytes, 0U);
      fake_cuda_fail("cuMemHostRegister", CUDA_SUCCESS, 0, 0);
    }
  }
}

TEST(Cuda, AShareIsPinnedOnlyAsFarAsItIsRead) {
  constexpr uint64_t kShare = 130 * kMiB;
  Rig rig("kind=host,size=256MiB,reserve=0");
  Block block = rig.client.AllocateForShare(kShare);
  const std::string bytes = Pattern(kBlockSize, 1);
  rig.client.WriteAsync({block.Span(const_cast<char*>(bytes.data()), 128 * kMiB - 9, kBlockSize)})
      .Wait();
  rig.client.Publish("s", std::move(block), {{{"data", "uint8", 1, {kShare}, 0}}});
  const Share share = rig.client.Attach("s");
  const Buffer to(0, kBlockSize);
  for (const uint64_t offset : {129 * kMiB, 128 * kMiB - 9}) {
    rig.client.ReadAsync({share.block().Span(to.pointer(), offset, kBlockSize)}, to.where()).Wait();
    EXPECT_EQ(fake_cuda_live("registrations"), offset > 128 * kMiB ? 1U : 2U);
  }
  EXPECT_TRUE(to.Holds(1));
}

TEST(Cuda, AWarmTransferTakesTwelveCallsAtMostAndLeavesNothingBehind) {
  Rig rig;
  const Buffer buffer(0, kBlockSize);
  const auto transfer = [&] {
    Client client = rig.daemon.Connect();
    Block block = client.Allocate(kBlockSize, {}, 0);
    block.Write(buffer.pointer(), buffer.where());
    const CallCount calls(nullptr);
    block.Write(buffer.pointer(), buffer.where());
    return calls.get();
  };
  transfer();
  const uint64_t kept = fake_cuda_live("events") + fake_cuda_live("streams");
  for (int i = 0; i < 10; ++i) EXPECT_LE(transfer(), 12U);
  EXPECT_EQ(fake_cuda_live("events") + fake_cuda_live("streams"), kept);
}

TEST(Cuda, ADeviceFenceFollowsEveryStreamAndSpoilsNoCapture) {
  for (const int version : {12050, 12040}) {
    InFreshProcess({{"FAKE_CUDA_DRIVER_VERSION", std::to_string(version)}}, [version] {
      const Stream own;
      Stream other;
      const mtier_stream on = own.get();
      mtier_transfer* fence = nullptr;
      EXPECT_EQ(mtier_note_capture(1), MTIER_OK);
      EXPECT_EQ(mtier_fence_device(&on, &fence), MTIER_UNSUPPORTED);
      EXPECT_EQ(mtier_note_capture(0), MTIER_OK);
      other.Hold();
      EXPECT_EQ(mtier_fence_device(&on, &fence), MTIER_OK);
      mtier_stream follower;
      EXPECT_EQ(mtier_transfer_stream(fence, &follower), MTIER_OK);
      EXPECT_EQ(follower.device, version < 12050 ? MTIER_HOST : 0);
      EXPECT_EQ(mtier_transfer_wait(fence, 20000), MTIER_TIMEOUT);
      fake_cuda_drain();
      if (follower.device != MTIER_HOST) {
        EXPECT_EQ(cuStreamQuery(static_cast<CUstream>(follower.handle)), CUDA_ERROR_NOT_READY);
      }
      other.Open();
      EXPECT_EQ(mtier_transfer_wait(fence, MTIER_FOREVER), MTIER_OK);
      mtier_transfer_release(fence);
    });
  }
}

TEST(Cuda, AHostBankMayHaveOtherAddressesOnTheGpu) {
  const std::string limit = std::to_string(2 * kMiB);
  InFreshProcess({{"FAKE_CUDA_HOST_POINTER", "0"}, {"FAKE_CUDA_REGISTER_LIMIT", limit}}, [] {
    Rig rig;
    EXPECT_TRUE(rig.RoundTrips(0, 5 * kMiB + 1));
    Block small = rig.client.Allocate(kBlockSize);
    EXPECT_NE(small.View(0), small.View());
    EXPECT_EQ(fake_cuda_backing(reinterpret_cast<CUdeviceptr>(small.View(0))), small.View());
    Block split = rig.client.Allocate(5 * kMiB);
    EXPECT_TRUE(Gives([&] { split.View(0); }, MTIER_UNSUPPORTED, "in parts"));
  });
}

// Returns how many calls of the batched kind and of the plain kind it took.
std::pair<uint64_t, uint64_t> WriteInPieces(Rig& rig, uint64_t count, uint64_t size) {
  const Block block = rig.client.Allocate(count * size, {}, 0);
  const Buffer from(0, Pattern(count * size, 1));
  std::vector<mtier_span> spans;
  spans.reserve(count);
  for (uint64_t i = 0; i < count; ++i) {
    spans.push_back(block.Span(from.pointer() + i * size, i * size, size));
  }
  const CallCount batched("cuMemcpyBatchAsync");
  const CallCount plain("cuMemcpyAsync");
  rig.client.WriteAsync(spans, from.where()).Wait();
  EXPECT_TRUE(Holds(block, 1));
  return {batched.get(), plain.get()};
}

TEST(Cuda, OnlyManySmallCopiesAreBatchedAndFewAtOnce) {
  for (const int version : {13000, 12080, 12020}) {
    InFreshProcess({{"FAKE_CUDA_DRIVER_VERSION", std::to_string(version)}}, [version] {
      using Calls = std::pair<uint64_t, uint64_t>;
      Rig rig;
      EXPECT_EQ(WriteInPieces(rig, 600, 8), version >= 12080 ? Calls(3, 0) : Calls(0, 600));
      EXPECT_EQ(WriteInPieces(rig, 31, 8), Calls(0, 31));
      EXPECT_EQ(WriteInPieces(rig, 32, 129 * kKiB), Calls(0, 32));
    });
  }
}

TEST(Cuda, ARefusedBatchIsCopiedOneByOne) {
  Rig rig;
  fake_cuda_fail("cuMemcpyBatchAsync", CUDA_ERROR_NOT_SUPPORTED, 0, 1);
  EXPECT_EQ(WriteInPieces(rig, 40, 8).second, 40U);
}

TEST(Cuda, AHalfQueuedBatchFailsOnlyOnceItsCopiesHaveEnded) {
  Rig rig;
  const Block block = Stored(rig.client, kBlockSize, 1);
  const Buffer from(0, kBlockSize);
  Stream stream;
  stream.Hold();
  fake_cuda_fail("cuMemcpyAsync", CUDA_ERROR_INVALID_VALUE, 1, 1);
  const Transfer write = rig.client.WriteAsync(
      {block.Span(from.pointer(), 0, 9), block.Span(from.pointer(), 9, 9)}, stream.Before(from));
  EXPECT_FALSE(write.WaitFor(kGlance));
  stream.Open();
  EXPECT_TRUE(Gives([&] { write.Wait(); }, MTIER_INVALID_ARGUMENT));
  EXPECT_TRUE(Gives([&] { Holds(block, 1); }, MTIER_DATA_LOSS));
}

TEST(Cuda, ARefusedCopyLeavesTheBlockAsItWas) {
  Rig rig;
  Block block = Stored(rig.client, kBlockSize, 1);
  const Buffer from(0, kBlockSize);
  for (const char* function : {"cuMemcpyAsync", "cuStreamWaitEvent", "cuEventRecord"}) {
    fake_cuda_fail(function, CUDA_ERROR_OUT_OF_MEMORY, 0, 1);
    EXPECT_TRUE(Gives([&] { block.Write(from.pointer(), from.where()); }, MTIER_OUT_OF_MEMORY));
    fake_cuda_drain();
    EXPECT_TRUE(Holds(block, 1)) << function;
  }
}

TEST(Cuda, ACopyWhoseEventCannotBeRecordedIsNotLeftUnderWay) {
  Rig rig;
  const Block block = Stored(rig.client, kBlockSize, 1);
  const Buffer to(0, kBlockSize);
  fake_cuda_fail("cuEventRecord", CUDA_ERROR_OUT_OF_MEMORY, 1, 1);
  EXPECT_TRUE(Gives([&] { block.Read(to.pointer(), to.where()); }, MTIER_OUT_OF_MEMORY));
  const std::string at_return = to.Get();
  fake_cuda_drain();
  EXPECT_TRUE(to.Get() == at_return);
}

TEST(Cuda, AQueryThatWantsAContextIsMadeAgain) {
  Rig rig;
  fake_cuda_fail("cuEventQuery", CUDA_ERROR_INVALID_CONTEXT, 0, 1);
  EXPECT_TRUE(rig.RoundTrips(0));
}

TEST(Cuda, WithNoStreamNamedATransferFollowsTheDefaultOne) {
  Rig rig;
  Block block = rig.client.Allocate(kBlockSize);
  const Buffer from(1, kBlockSize);
  Stream kernels(1);
  kernels.Launch([&] { from.Set(Pattern(kBlockSize, 1)); }, nullptr);
  Where where = from.where();
  where.after.clear();
  block.Write(from.pointer(), where);
  EXPECT_TRUE(Holds(block, 1));
}

TEST(Cuda, AHeldStreamDoesNotHoldAnothersTransfers) {
  Rig rig;
  Block held = rig.client.Allocate(kBlockSize);
  Block other = rig.client.Allocate(kBlockSize);
  const Buffer from(0, kBlockSize);
  Stream streams[2];
  streams[0].Hold();
  const Transfer first = held.WriteAsync(from.pointer(), streams[0].Before(from));
  EXPECT_TRUE(other.WriteAsync(from.pointer(), streams[1].Before(from)).WaitFor(kPatience));
  EXPECT_FALSE(first.Ready());
}

TEST(Cuda, ATrimGivesUpTheCacheBeforeItWaitsForAHeldStream) {
  Rig rig;
  Client other = rig.daemon.Connect();
  // Under load the trim may be over before the stream is opened, so it gets more tries.
  EXPECT_TRUE(Eventually([&] {
    rig.client.Trim();
    other.Trim();
    Block held = rig.client.Allocate(16 * kMiB);
    rig.client.Reserve(32 * kMiB);
    Stream stream;
    stream.Hold();
    held.Free({stream.get()});
    const Block granted = other.Allocate(48 * kMiB);
    stream.Open();
    other.Clients();  // which waits for the client's answer
    // Only a trim that was still waiting has given up the held block's segment.
    return rig.client.Usage().leased_bytes == 0;
  }));
}

TEST(Cuda, ACopyBetweenPinnedMemoryAndAGpuBankIsWaitedFor) {
  Rig rig(GpuBank("fd"));
  void* pinned = nullptr;
  ASSERT_EQ(cuMemHostAlloc(&pinned, kBlockSize, 0), CUDA_SUCCESS);
  Stored(rig.client, kBlockSize, 1).Read(pinned);
  EXPECT_TRUE(std::string_view(static_cast<char*>(pinned), kBlockSize) == Pattern(kBlockSize, 1));
  EXPECT_OK(cuMemFreeHost(pinned));
}

TEST(Cuda, ACapturingStreamIsRefusedAndItsCaptureSurvives) {
  Rig rig;
  Block block = Stored(rig.client, kBlockSize, 1);
  const Buffer buffer(0, kBlockSize);
  const Stream captured;
  const Stream other;
  ASSERT_EQ(cuStreamBeginCapture(captured.handle(), CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  const Transfer read = block.ReadAsync(buffer.pointer(), other.Before(buffer));
  EXPECT_TRUE(Gives([&] { block.Write(buffer.pointer(), captured.Before(buffer)); },
                    MTIER_UNSUPPORTED, "captured"));
  EXPECT_TRUE(Gives([&] { read.Precede(captured.get()); }, MTIER_UNSUPPORTED));
  EXPECT_TRUE(Gives([&] { block.Free({captured.get()}); }, MTIER_UNSUPPORTED));
  InBackground([&] { read.Wait(); }).get();
  EXPECT_TRUE(Holds(block, 1));
  block.Free();
  rig.client.Trim();
  CUgraph graph = nullptr;
  EXPECT_OK(cuStreamEndCapture(captured.handle(), &graph));
  EXPECT_OK(cuGraphDestroy(graph));
}

TEST(Cuda, TheCallersContextIsLeftCurrent) {
  Rig rig(GpuBank("fd"));
  const Buffer from(1, kBlockSize);
  fake_cuda::test::UseDevice(0);
  CUcontext before = nullptr;
  CUcontext after = nullptr;
  EXPECT_OK(cuCtxGetCurrent(&before));
  rig.client.Allocate(kBlockSize).Write(from.pointer(), from.where());
  EXPECT_TRUE(
      Gives([&] { rig.client.Allocate(kBlockSize).View(7); }, MTIER_INVALID_ARGUMENT, "GPU 7"));
  EXPECT_OK(cuCtxGetCurrent(&after));
  EXPECT_EQ(after, before);
}

TEST(Cuda, ABanksGpuIsFoundInAnyOrderOrReachedWhenHidden) {
  for (const char* visible : {"1,0", "0"}) {
    InFreshProcess({{"CUDA_VISIBLE_DEVICES", visible}}, [] {
      for (const char* handle : {"fd", "fabric", "ipc"}) {
        Rig rig(GpuBank(handle));
        const Block block = Stored(rig.client, kBlockSize, 1);
        mtier_block_info info = MTIER_BLOCK_INFO_INIT;
        EXPECT_EQ(mtier_block_describe(rig.client.get(), block.id(), &info), MTIER_OK);
        EXPECT_EQ(info.device, 0) << handle;
        EXPECT_TRUE(rig.RoundTrips(0)) << handle;
      }
    });
  }
}

TEST(Cuda, AGpuThatCannotBeReachedIsRefusedAndNoLeaseStays) {
  for (const auto* setting : {"FAKE_CUDA_PEER", "FAKE_CUDA_UNREACHABLE"}) {
    InFreshProcess({{setting, setting == std::string("FAKE_CUDA_PEER") ? "0" : "1"}}, [] {
      for (const char* handle : {"auto", "fd", "fabric", "ipc"}) {
        Rig rig(GpuBank(handle));
        EXPECT_TRUE(Gives([&] { rig.RoundTrips(0); }, MTIER_UNSUPPORTED, "peer access")) << handle;
        EXPECT_TRUE(Eventually([&] { return rig.daemon.LeasedBytes() == 0; })) << handle;
      }
    });
  }
}

TEST(Cuda, WithoutTheImexChannelAutoFallsBackAndFabricIsRefused) {
  InFreshProcess({{"FAKE_CUDA_IMEX", "0"}}, [] {
    EXPECT_TRUE(Rig(GpuBank("auto")).RoundTrips(0));
    Rig rig(GpuBank("fabric"));
    EXPECT_TRUE(Gives([&] { rig.RoundTrips(0); }, MTIER_PERMISSION, "imex"));
    EXPECT_TRUE(Eventually([&] { return rig.daemon.LeasedBytes() == 0; }));
  });
}

TEST(Cuda, AVirtualMemoryBankOutlivesItsDaemon) {
  for (const char* handle : {"fd", "fabric"}) {
    Rig rig(GpuBank(handle));
    const Block block = Stored(rig.client, kBlockSize, 1);
    const Buffer to(0, kBlockSize);
    rig.daemon.Stop(SIGKILL);
    block.Read(to.pointer(), to.where());
    EXPECT_TRUE(to.Holds(1));
    EXPECT_TRUE(Holds(block, 1));
  }
}

TEST(Cuda, AnIpcBankEndsWithItsDaemonAndServesAgainAfterARestart) {
  Rig rig(GpuBank("ipc"));
  Block block = Stored(rig.client, kBlockSize, 1);
  const Buffer to(0, kBlockSize);
  rig.daemon.Stop(SIGKILL);
  EXPECT_TRUE(Gives([&] { Holds(block, 1); }, MTIER_DATA_LOSS, "handle=ipc"));
  EXPECT_TRUE(Gives([&] { block.Read(to.pointer(), to.where()); }, MTIER_DATA_LOSS));
  EXPECT_TRUE(Gives([&] { block.View(0); }, MTIER_DATA_LOSS));
  rig.daemon.Start();
  EXPECT_TRUE(rig.RoundTrips(1));
  EXPECT_TRUE(rig.RoundTrips(kHost));
}

TEST(Cuda, AnIpcReadQueuedBeforeTheDaemonDiesGivesDataLoss) {
  for (const int device : {kHost, 0}) {
    Rig rig(GpuBank("ipc"));
    const Block block = Stored(rig.client, kBlockSize, 1);
    const Buffer to(device, kBlockSize);
    Stream stream;
    stream.Hold();
    const Transfer read = block.ReadAsync(to.pointer(), stream.Before(to));
    rig.daemon.Stop(SIGKILL);
    stream.Open();
    EXPECT_TRUE(Gives([&] { read.Wait(); }, MTIER_DATA_LOSS, "handle=ipc")) << device;
  }
}

TEST(Cuda, DisconnectingClosesIpcMemoryBeforeTheDaemonFreesIt) {
  Rig rig(GpuBank("ipc"));
  for (int i = 0; i < 20; ++i) {
    EXPECT_TRUE(rig.RoundTrips(0, 6 * kMiB));
    rig.client = rig.daemon.Connect();
  }
}

}  // namespace
}  // namespace mtier::test
