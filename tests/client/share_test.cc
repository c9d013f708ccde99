// Shares and limits, through the C++ header.
#include <fstream>

#include "tests/client/memory.h"

namespace mtier::test {
namespace {

constexpr uint64_t kShareSize = 3 * kMiB + 8;

Manifest OneTensor(uint64_t size = kShareSize) { return {{{"data", "uint8", 1, {size}, 0}}}; }

uint64_t Publish(Client& client, const std::string& name, uint64_t seed,
                 const PublishOptions& options = {}, const BankRef& bank = {}) {
  Block block = client.AllocateForShare(kShareSize, bank);
  const std::string bytes = Pattern(kShareSize, seed);
  // Not waited for: publishing does that.
  const Transfer writing = block.WriteAsync(bytes.data());
  return client.Publish(name, std::move(block), OneTensor(), options);
}

bool Reads(const Share& share, uint64_t seed, int device = kHost) {
  const Buffer to(device, kShareSize);
  share.Read(share.tensor("data"), to.pointer(), to.where());
  return to.Holds(seed);
}

class Shares : public testing::Test {
 protected:
  Daemon daemon_;
  Client client_ = daemon_.Connect();
};

TEST_F(Shares, AnotherClientGetsTheBytesAndTheManifest) {
  Block block = client_.AllocateForShare(48);
  block.Write(Pattern(48, 1).data());
  const std::string odd("a\0b", 3);
  client_.Publish(
      "s", std::move(block),
      {{{"rows", "float32", 4, {2, 3}, 24}, {"columns", "float32", 4, {3, 2}, 24, {1, 3}}},
       {{odd, odd}}});
  Share share = daemon_.Connect().Attach("s");
  EXPECT_EQ(share.manifest().metadata.at(odd), odd);
  EXPECT_EQ(share.tensor("rows").strides, (std::vector<uint64_t>{3, 1}));
  const Tensor& columns = share.tensor("columns");
  EXPECT_EQ(columns.strides, (std::vector<uint64_t>{1, 3}));
  EXPECT_EQ(std::string(static_cast<char*>(share.View(columns)), columns.bytes()),
            Pattern(48, 1).substr(24));
  EXPECT_EQ(client_.FindShare("s")->readers, 1U);
  EXPECT_FALSE(client_.FindShare("t"));
  EXPECT_EQ(client_.Usage().leased_bytes, 0U);
}

TEST_F(Shares, NoReaderCanChangeWhatOthersSee) {
  Publish(client_, "s", 1);
  Share share = client_.Attach("s");
  const std::string other(share.block().size(), 'x');
  EXPECT_TRUE(Gives([&] { share.block().Write(other.data()); }, MTIER_PERMISSION, "new version"));
  other.copy(static_cast<char*>(share.block().View()), other.size());
  EXPECT_TRUE(Reads(share, 1));
  EXPECT_TRUE(Reads(client_.Attach("s"), 1));
}

TEST_F(Shares, ReplacingKeepsTheOldVersionOnlyForItsReaders) {
  Publish(client_, "s", 1);
  const uint64_t one = daemon_.LeasedBytes();
  {
    const Share old = client_.Attach("s");
    EXPECT_TRUE(Gives([&] { Publish(client_, "s", 2); }, MTIER_ALREADY_EXISTS));
    Publish(client_, "s", 3, {.replace = true});
    EXPECT_TRUE(Reads(old, 1));
    EXPECT_TRUE(Reads(client_.Attach("s"), 3));
  }
  EXPECT_TRUE(Eventually([&] { return daemon_.LeasedBytes() == one; }));
  client_.Unpublish("s");
  EXPECT_TRUE(Eventually([&] { return daemon_.LeasedBytes() == 0; }));
}

TEST_F(Shares, AttachWaitsForThePublisherOnlyIfAsked) {
  EXPECT_TRUE(Gives([&] { client_.Attach("s"); }, MTIER_NOT_FOUND));
  EXPECT_TRUE(Gives([&] { client_.Attach("s", 10ms); }, MTIER_TIMEOUT));
  auto reader = InBackground([&] { EXPECT_TRUE(Reads(client_.Attach("s", kPatience), 1)); });
  EXPECT_TRUE(StillRuns(reader));
  Publish(client_, "s", 1);
  reader.get();
}

TEST_F(Shares, VersionsRiseAcrossReplacingRemovingAndRestarting) {
  const uint64_t first = Publish(client_, "s", 1);
  const uint64_t second = Publish(client_, "s", 2, {.replace = true});
  EXPECT_GT(second, first);
  EXPECT_EQ(client_.FindShare("s")->version, second);
  EXPECT_EQ(client_.Attach("s").info().version, second);
  client_.Unpublish("s");
  daemon_.Stop(SIGKILL);
  daemon_.Start();
  EXPECT_GT(Publish(client_, "s", 3), second);
}

class SharesInEachBank : public testing::TestWithParam<const char*> {
 protected:
  Daemon daemon_{{kHostBank, GetParam()}};
  Client client_ = daemon_.Connect();
};

INSTANTIATE_TEST_SUITE_P(, SharesInEachBank,
                         testing::Values("name=home,kind=host,size=64MiB,reserve=0",
                                         "name=home,kind=disk,size=64MiB,path={dir}",
                                         "name=home,kind=dpu,{agent}"),
                         [](const auto& each) { return std::to_string(each.index); });

TEST_P(SharesInEachBank, AttachWaitsForANewerVersion) {
  const uint64_t first = Publish(client_, "s", 1, {}, "home");
  EXPECT_TRUE(Reads(client_.Attach("s", {}, kHost, first - 1), 1));
  EXPECT_TRUE(Gives([&] { client_.Attach("s", {}, kHost, first + 7); }, MTIER_NOT_FOUND,
                    fmt::format("version {}, and one newer than {}", first, first + 7)));
  EXPECT_TRUE(Gives([&] { client_.Attach("s", 10ms, kHost, first); }, MTIER_TIMEOUT));
  auto reader =
      InBackground([&] { EXPECT_TRUE(Reads(client_.Attach("s", kPatience, kHost, first), 2)); });
  EXPECT_TRUE(StillRuns(reader));
  Publish(client_, "s", 2, {.replace = true}, "home");
  reader.get();
}

TEST_P(SharesInEachBank, ReplacingLeavesTheBankOnlyIfAnotherIsNamed) {
  EXPECT_EQ(client_.FindShareBank("s").c_str(), nullptr);
  const uint64_t first = Publish(client_, "s", 1, {}, "home");
  EXPECT_STREQ(client_.FindShareBank("s").c_str(), "1");
  const uint64_t second = Publish(client_, "s", 2, {.replace = true});
  EXPECT_GT(second, first);
  EXPECT_EQ(client_.FindShare("s")->bank, "home");
  EXPECT_TRUE(Reads(client_.Attach("s"), 2));
  EXPECT_TRUE(Eventually([&] { return daemon_.LeasedBytes() == 0; }));
  EXPECT_GT(Publish(client_, "s", 3, {.replace = true}, "ram"), second);
  EXPECT_EQ(client_.FindShare("s")->bank, "ram");
}

TEST(SharesOnDisk, AFullBankRefusesTheReplacementRatherThanOverflowToMemory) {
  const Daemon daemon({kHostBank, "name=ssd,kind=disk,size=4MiB,overflow=ram,path={dir}"});
  Client client = daemon.Connect();
  Publish(client, "s", 1, {}, "ssd");
  EXPECT_TRUE(
      Gives([&] { Publish(client, "s", 2, {.replace = true}); }, MTIER_OUT_OF_MEMORY, "same kind"));
  EXPECT_TRUE(Reads(client.Attach("s"), 1));
  EXPECT_TRUE(Eventually([&] { return daemon.LeasedBytes() == 0; }));
}

TEST_F(Shares, AManifestThatLiesIsRefusedWithTheReason) {
  const std::pair<Tensor, const char*> lies[] = {
      {{"t", "uint8", 1, {65}, 0}, "does not lie in"},
      {{"t", "uint8", 1, {1}, UINT64_MAX}, "does not lie in"},
      {{"t", "uint8", 1, {uint64_t{1} << 32, uint64_t{1} << 32}, 0}, "larger than"},
      {{"t", "float32", 4, {1}, 2}, "aligned"},
      {{"t", "uint8", 0, {1}, 0}, "1 to 256 bytes"},
      {{"t", "uint8", 1, {2, 2}, 0, {60, 1}}, "gaps"},
      {{"t", "uint8", 1, std::vector<uint64_t>(65, 1), 0}, "64 dimensions"},
      {{"\xff", "uint8", 1, {1}, 0}, "not text"},
      {{"data", "uint8", 1, {1}, 0}, "twice"},
  };
  for (const auto& lie : lies) {
    Manifest manifest = OneTensor(64);
    manifest.tensors.push_back(lie.first);
    EXPECT_TRUE(Gives([&] { client_.Publish("s", client_.AllocateForShare(64), manifest); },
                      MTIER_INVALID_ARGUMENT, lie.second));
  }
  EXPECT_TRUE(Gives([&] { client_.Publish("s", client_.Allocate(64), OneTensor(64)); },
                    MTIER_INVALID_ARGUMENT, "MTIER_FOR_SHARE"));
  EXPECT_TRUE(client_.Shares().empty());
  client_.Trim();
  EXPECT_TRUE(Eventually([&] { return daemon_.LeasedBytes() == 0; }));
}

TEST_F(Shares, ARestartInTheMiddlePublishesNothing) {
  Block block = client_.AllocateForShare(kShareSize);
  daemon_.Stop(SIGKILL);
  daemon_.Start();
  const Block other = client_.AllocateForShare(kShareSize);  // has the same lease id in the new run
  EXPECT_TRUE(
      Gives([&] { client_.Publish("s", std::move(block), OneTensor()); }, MTIER_UNAVAILABLE));
  EXPECT_TRUE(client_.Shares().empty());
}

TEST_F(Shares, AnIdleReaderStillLetsGoOfWhatItFreedWhileTheDaemonWasStopped) {
  Publish(client_, "a", 1);
  Publish(client_, "b", 2);
  Client reader = daemon_.Connect(1s);
  {
    const Share a = reader.Attach("a");
    const Share b = reader.Attach("b");
    client_.Unpublish("a");
    client_.Unpublish("b");
    daemon_.Pause();
  }
  daemon_.Resume();
  EXPECT_TRUE(Eventually([&] { return daemon_.LeasedBytes() == 0; }));
}

TEST_F(Shares, ANewerHeadersManifestIsRefusedOnlyIfItSetsWhatIsNew) {
  struct {
    mtier_tensor known;
    uint64_t added;
  } tensor = {{sizeof tensor, 0, "t", "uint8", nullptr, nullptr, 0, 1}, 1};
  const mtier_tensor* pointer = &tensor.known;
  struct {
    mtier_manifest known;
    uint64_t added;
  } manifest = {{sizeof manifest, 1, &pointer, nullptr, 0}, 0};
  const auto publish = [&] {
    const Block block = client_.AllocateForShare(1);
    return mtier_publish(client_.get(), "s", block.id(), &manifest.known, MTIER_REPLACE);
  };
  EXPECT_EQ(publish(), MTIER_UNSUPPORTED);
  std::swap(tensor.added, manifest.added);
  EXPECT_EQ(publish(), MTIER_UNSUPPORTED);
  manifest.added = 0;
  EXPECT_EQ(publish(), MTIER_OK);
}

TEST_F(Shares, FiguresAndLimitsAreThereForCppToo) {
  client_.Allocate(kMiB);
  const Block block = client_.Allocate(100);
  EXPECT_EQ(client_.Usage("ram").peak_bytes, kMiB);
  client_.ResetPeak();
  EXPECT_EQ(client_.Usage().peak_bytes, block.size());
  EXPECT_EQ(client_.SetLimit(MTIER_MEMORY_LIMIT, 150), MTIER_NO_LIMIT);
  EXPECT_TRUE(Gives([&] { client_.Allocate(51); }, MTIER_OUT_OF_MEMORY, "memory limit"));
  EXPECT_TRUE(Gives([&] { client_.SetLimit(MTIER_WIRED_LIMIT, mtier_physical_memory()); },
                    MTIER_INVALID_ARGUMENT, "recommended"));
}

#ifdef MTIER_TEST_CUDA

// The kilobytes that this process has copied of the mapping at `address`.
uint64_t OwnKilobytes(const void* address) {
  std::ifstream maps("/proc/self/smaps");
  const std::string start = fmt::format("{:x}-", reinterpret_cast<uintptr_t>(address));
  std::string word;
  while (maps >> word && !word.starts_with(start)) continue;
  while (maps >> word && word != "Anonymous:") continue;
  uint64_t kilobytes = UINT64_MAX;
  maps >> kilobytes;
  return kilobytes;
}

TEST(CudaShares, UploadingAHostShareCopiesNoPageWhetherOrNotItCanBePinned) {
  for (const bool pinnable : {true, false}) {
    fake_cuda::test::InFreshProcess({{"FAKE_CUDA_READ_ONLY_REGISTER", pinnable ? "1" : "0"}}, [&] {
      const DriverAudit audit;
      const Daemon daemon;
      Client client = daemon.Connect();
      Publish(client, "s", 1);
      Share share = client.Attach("s", {}, 0);
      const void* view = share.block().View();
      EXPECT_TRUE(Reads(share, 1, 0));
      EXPECT_EQ(OwnKilobytes(view), 0U);
      EXPECT_EQ(fake_cuda_pageable_copies() == 0, pinnable);
      EXPECT_EQ(client.Usage().wired_bytes, pinnable ? share.block().size() : 0);
    });
  }
}

TEST(CudaShares, AViewOfAGpuBankCannotBeWrittenByMistake) {
  const DriverAudit audit;
  const Daemon daemon({"kind=gpu,size=64MiB,handle=fd"});
  Client client = daemon.Connect();
  Publish(client, "s", 1);
  Share share = client.Attach("s", {}, 1);
  const auto view = reinterpret_cast<CUdeviceptr>(share.block().View(1));
  fake_cuda::test::UseDevice(1);
  EXPECT_NE(cuMemsetD8Async(view, 0, 1, nullptr), CUDA_SUCCESS);
  EXPECT_TRUE(Reads(share, 1, 1));
}

TEST(CudaShares, AReplacementStaysInItsGpuBank) {
  const DriverAudit audit;
  const Daemon daemon({kHostBank, "name=hbm,kind=gpu,size=64MiB,handle=fd"});
  Client client = daemon.Connect();
  Publish(client, "s", 1, {}, "hbm");
  Publish(client, "s", 2, {.replace = true});
  const Share share = client.Attach("s", {}, 0);
  EXPECT_EQ(share.info().bank, "hbm");
  EXPECT_TRUE(Reads(share, 2, 0));
}

TEST(CudaShares, PublishingWaitsForAHeldWriteAndUnpinsFirst) {
  const DriverAudit audit;
  const Daemon daemon;
  Client client = daemon.Connect();
  const Buffer from(0, Pattern(kShareSize, 1));
  Stream stream;
  stream.Hold();
  Block block = client.AllocateForShare(kShareSize, {}, 0);
  const Transfer writing = block.WriteAsync(from.pointer(), stream.Before(from));
  auto publishing = InBackground([&] { client.Publish("s", std::move(block), OneTensor()); });
  EXPECT_TRUE(StillRuns(publishing));
  EXPECT_TRUE(client.Shares().empty());
  stream.Open();
  publishing.get();
  EXPECT_EQ(fake_cuda_live("registrations"), 0U);
  EXPECT_TRUE(Reads(client.Attach("s"), 1));
}

#endif

}  // namespace
}  // namespace mtier::test
