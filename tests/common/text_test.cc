// Sizes, UUIDs and errors as text, and users' text made safe to show.
#include "common/text.h"

#include "common/gpu_uuid.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "tests/common/support.h"

namespace mtier::test {
namespace {

TEST(Sizes, BinaryUnitsAndBareLettersArePowersOf1024) {
  EXPECT_EQ(ParseSize("4096"), 4096);
  EXPECT_EQ(ParseSize("7 B"), 7);
  EXPECT_EQ(ParseSize("3k"), 3 * kKiB);
  EXPECT_EQ(ParseSize("512MiB"), 512 * kMiB);
  EXPECT_EQ(ParseSize("1.5G"), 1536 * kMiB);
  EXPECT_EQ(ParseSize("2Gi"), 2 * kGiB);
  EXPECT_EQ(ParseSize("2 tib"), 2048 * kGiB);
}

TEST(Sizes, DecimalUnitsArePowersOf1000) {
  EXPECT_EQ(ParseSize("1kB"), 1000);
  EXPECT_EQ(ParseSize("1.1 MB"), 1'100'000);
  EXPECT_EQ(ParseSize("4gb"), 4'000'000'000);
}

TEST(Sizes, PastedSpacesAreIgnored) { EXPECT_EQ(ParseSize(" 4\u00A0GiB\r\n"), 4 * kGiB); }

TEST(Sizes, APercentageNeedsAWhole) {
  EXPECT_EQ(ParseSize("12.5 %", 8 * kGiB), kGiB);
  EXPECT_EQ(ParseSize("100%", 12345), 12345);
  EXPECT_TRUE(Fails([] { ParseSize("25%"); }, Code::kInvalidArgument, {"not a size"}));
  EXPECT_TRUE(Fails([] { ParseSize("101%", kGiB); }, Code::kInvalidArgument, {"100%"}));
}

TEST(Sizes, WhatCouldBeMisreadIsRefusedWithAnExample) {
  for (const char* text : {"", "G", ".", "-1", "1.5", "1,5G", "1,024", "1 024", "1.2.3M", "1e9",
                           "0x10", "inf", "nan", "4 gigs", "4GiB4"}) {
    EXPECT_TRUE(Fails([&] { ParseSize(text); }, Code::kInvalidArgument, {Quote(text), "512MiB"}));
  }
}

TEST(Sizes, NothingPassesTheLimit) {
  EXPECT_EQ(ParseSize(std::to_string(kMaxBytes)), kMaxBytes);
  for (const std::string& text : {std::to_string(kMaxBytes + 1), std::string(30, '9') + "T"}) {
    EXPECT_TRUE(Fails([&] { ParseSize(text); }, Code::kInvalidArgument, {"1.0 PiB"}));
  }
}

TEST(Sizes, AreShownInTheLargestUnitThatFits) {
  EXPECT_EQ(FormatSize(1023), "1023 B");
  EXPECT_EQ(FormatSize(1536), "1.5 KiB");
  EXPECT_EQ(FormatSize(kGiB - 1), "1.0 GiB");
  EXPECT_EQ(FormatSize(UINT64_MAX), "16.0 EiB");
}

TEST(Text, PrintableEscapesWhatATerminalWouldObey) {
  EXPECT_EQ(Printable("a\x1b[2J\n"), R"(a\x1b[2J\x0a)");
  EXPECT_EQ(Printable("\u009B\u2028"), R"(\u009b\u2028)");
  EXPECT_EQ(Printable("gr\u00F6\u00DFe \U0001F600"), "gr\u00F6\u00DFe \U0001F600");
}

TEST(Text, BytesThatAreNotUtf8AreEscapedOrReplaced) {
  EXPECT_EQ(Printable("\xC0\xAF"), R"(\xc0\xaf)");          // overlong
  EXPECT_EQ(Printable("\xED\xA0\x80"), R"(\xed\xa0\x80)");  // a surrogate
  EXPECT_EQ(Printable("\xF4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");
  EXPECT_EQ(ValidUtf8("\u00E9\xE2\x82"), "\u00E9\uFFFD\uFFFD");
}

TEST(Text, APrefixEndsBetweenCharacters) {
  EXPECT_EQ(Prefix("a\u20ACz", 3), "a");
  EXPECT_EQ(Prefix("a\u20ACz", 4), "a\u20AC");
  EXPECT_EQ(Prefix("abc", 9), "abc");
}

TEST(Text, ALongQuoteIsCutAndSaysSo) {
  EXPECT_EQ(Quote("ram"), "\"ram\"");
  EXPECT_EQ(Quote(std::string(kMiB, 'x')), '"' + std::string(300, 'x') + "...\"");
}

TEST(Text, LowerLeavesOtherScriptsAlone) { EXPECT_EQ(Lower("RAM-\u00C4"), "ram-\u00C4"); }

TEST(GpuUuid, EverySpellingComesBackAsNvidiaSmiPrintsIt) {
  const std::string printed = "GPU-00112233-4455-6677-8899-aabbccddeeff";
  for (const char* text : {printed.c_str(), " mig-00112233-4455-6677-8899-AABBCCDDEEFF\n",
                           "00112233445566778899aabbccddeeff"}) {
    const std::string bytes = ParseGpuUuid(text).value_or("");
    EXPECT_EQ(bytes.size(), kGpuUuidBytes);
    EXPECT_EQ(FormatGpuUuid(bytes), printed);
  }
}

TEST(GpuUuid, OtherTextIsNotOne) {
  for (const char* text : {"", "0", "GPU-00112233", "0011223344556677889gaabbccddeeff",
                           "00112233445566778899aabbccddeeff00"}) {
    EXPECT_FALSE(ParseGpuUuid(text)) << text;
  }
}

TEST(Failures, AnErrnoKeepsItsKind) {
  EXPECT_TRUE(Fails([] { FailErrno(EACCES, "read x"); }, Code::kPermission, {"cannot read x: "}));
  EXPECT_TRUE(Fails([] { FailErrno(EMFILE, "open"); }, Code::kOutOfMemory,
                    {"common_test", "open files", "ulimit -n"}));
}

TEST(Failures, EveryGrpcStatusHasACode) {
  EXPECT_EQ(CodeFromWire(8), Code::kOutOfMemory);
  EXPECT_EQ(CodeFromWire(12), Code::kUnsupported);
  EXPECT_EQ(CodeFromWire(16), Code::kPermission);
  EXPECT_EQ(CodeFromWire(99), Code::kInternal);
}

}  // namespace
}  // namespace mtier::test
