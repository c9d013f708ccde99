// What the C functions make of their arguments.
#include "tests/client/support.h"

namespace mtier::test {
namespace {

class Arguments : public testing::Test {
 protected:
  mtier_status Allocate(const mtier_allocate_options* options, const char* bank = nullptr,
                        uint64_t size = 1) {
    return mtier_allocate(raw_, bank, size, options, &id_, nullptr);
  }

  Daemon daemon_{{"name=ram,kind=host,size=16MiB,reserve=0,overflow=more",
                  "name=more,kind=host,size=16MiB,reserve=0"}};
  Client client_ = daemon_.Connect();
  mtier_client* raw_ = client_.get();
  mtier_block id_ = 0;
};

TEST_F(Arguments, NullIsRefusedOrMeansNothing) {
  ASSERT_EQ(Allocate(nullptr), MTIER_OK);
  for (const mtier_status status : {
           mtier_connect(nullptr, nullptr),
           mtier_parse_size(nullptr, &id_),
           mtier_allocate(raw_, nullptr, 1, nullptr, nullptr, nullptr),
           mtier_free(nullptr, id_, nullptr, 0),
           mtier_free(raw_, id_, nullptr, 1),
           mtier_block_describe(raw_, id_, nullptr),
           mtier_block_view(raw_, id_, MTIER_HOST, nullptr),
           mtier_get_usage(raw_, nullptr, nullptr),
           mtier_write(raw_, nullptr, 1, nullptr, nullptr),
           mtier_list_banks(raw_, nullptr, nullptr),
       }) {
    EXPECT_EQ(status, MTIER_INVALID_ARGUMENT);
  }
  mtier_disconnect(nullptr);
  mtier_transfer_release(nullptr);
  EXPECT_EQ(mtier_transfer_wait(nullptr, 0), MTIER_OK);
  EXPECT_EQ(mtier_free(raw_, id_, nullptr, 0), MTIER_OK);
  EXPECT_EQ(mtier_free(raw_, id_, nullptr, 0), MTIER_INVALID_ARGUMENT);
}

TEST_F(Arguments, BadBanksSizesAndDevicesAreRefused) {
  EXPECT_TRUE(Gives([&] { client_.Allocate(1, "nope"); }, MTIER_NOT_FOUND, "ram"));
  EXPECT_TRUE(Gives([&] { client_.Allocate(1, 2); }, MTIER_NOT_FOUND));
  EXPECT_TRUE(Gives([&] { client_.Allocate(1, std::string(9999, '\xff')); }, MTIER_NOT_FOUND));
  EXPECT_TRUE(Gives([&] { client_.Allocate(1, ""); }, MTIER_INVALID_ARGUMENT));
  EXPECT_TRUE(Gives([&] { client_.Allocate(UINT64_MAX); }, MTIER_INVALID_ARGUMENT));
  EXPECT_TRUE(Gives([&] { client_.Reserve(UINT64_MAX); }, MTIER_INVALID_ARGUMENT));
  EXPECT_TRUE(Gives([&] { client_.Allocate(kGiB); }, MTIER_OUT_OF_MEMORY, "ram"));
  EXPECT_TRUE(Gives([&] { client_.Allocate(1, {}, -2); }, MTIER_INVALID_ARGUMENT));
  EXPECT_EQ(daemon_.LeasedBytes(), 0U);
}

TEST_F(Arguments, ANewerOptionsStructPassesUnlessItSetsWhatIsNew) {
  struct {
    mtier_allocate_options known = MTIER_ALLOCATE_OPTIONS_INIT;
    uint64_t newer = 0;
  } options;
  for (const uint32_t size : {0U, 8U, UINT32_MAX}) {
    options.known.size = size;
    EXPECT_EQ(Allocate(&options.known), MTIER_INVALID_ARGUMENT);
  }
  options.known.size = sizeof options;
  EXPECT_EQ(Allocate(&options.known), MTIER_OK);
  options.newer = 1;
  EXPECT_EQ(Allocate(&options.known), MTIER_UNSUPPORTED);
  options.known = {sizeof options.known, 0x80, MTIER_HOST, 0};
  EXPECT_EQ(Allocate(&options.known), MTIER_UNSUPPORTED);
  options.known = {sizeof options.known, 0, MTIER_HOST, 1};
  EXPECT_EQ(Allocate(&options.known), MTIER_UNSUPPORTED);
}

TEST_F(Arguments, ANewerRecordIsFilledWithZerosPastWhatIsKnown) {
  const Block block = client_.Allocate(5);
  struct {
    mtier_usage known = MTIER_USAGE_INIT;
    uint64_t newer = 7;
  } usage;
  usage.known.size = sizeof usage;
  EXPECT_EQ(mtier_get_usage(raw_, "ram", &usage.known), MTIER_OK);
  EXPECT_EQ(usage.known.active_bytes, 5U);
  EXPECT_EQ(usage.newer, 0U);
  usage.known.size = 8;
  EXPECT_EQ(mtier_get_usage(raw_, "ram", &usage.known), MTIER_INVALID_ARGUMENT);
}

TEST_F(Arguments, NoWaitUsesOnlyTheCache) {
  mtier_allocate_options options = MTIER_ALLOCATE_OPTIONS_INIT;
  options.flags = MTIER_NO_WAIT;
  EXPECT_EQ(Allocate(&options, "ram", kMiB), MTIER_WOULD_BLOCK);
  client_.Reserve(kMiB, "ram");
  EXPECT_EQ(Allocate(&options, "ram", kMiB), MTIER_OK);
}

TEST_F(Arguments, ABlockSaysWhichBankItOverflowedTo) {
  const Block full = client_.Allocate(16 * kMiB, 0);
  const Block spilled = Stored(client_, kMiB, 1, "ram");
  EXPECT_EQ(full.bank_id(), 0U);
  EXPECT_EQ(spilled.bank_id(), 1U);
  EXPECT_EQ(client_.Usage("more").active_bytes, kMiB);
}

TEST_F(Arguments, AnObserverCannotAllocate) {
  const std::string socket = daemon_.socket();
  mtier_connect_options options = MTIER_CONNECT_OPTIONS_INIT;
  options.socket = socket.c_str();
  options.flags = MTIER_OBSERVER;
  Client observer(options);
  EXPECT_EQ(observer.Clients().size(), 1U);
  EXPECT_TRUE(Gives([&] { observer.Allocate(1); }, MTIER_PERMISSION));
}

TEST_F(Arguments, EachThreadHasItsOwnLastError) {
  EXPECT_EQ(Allocate(nullptr, "mine"), MTIER_NOT_FOUND);
  InBackground([&] { EXPECT_EQ(Allocate(nullptr, "theirs"), MTIER_NOT_FOUND); }).get();
  EXPECT_NE(std::string(mtier_last_error()).find("mine"), std::string::npos);
}

}  // namespace
}  // namespace mtier::test
