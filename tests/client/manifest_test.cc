// The stored form of a manifest. Shares outlive their publishers, so these bytes must never change.
#include "client/shares/manifest.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "tests/common/support.h"

namespace mtier::client {
namespace {

using namespace std::string_literals;
using test::Fails;

constexpr uint64_t kBlockBytes = 48;
constexpr size_t kMostEntries = size_t{1} << 20;

const std::string kVersion1 = "\x08\x01";
// Name, dtype, item_bytes, shape, strides and offset.
const std::string kTensors =
    "\x12\x12"
    "\x0a\x01w"
    "\x12\x07"
    "float32"
    "\x18\x04"
    "\x22\x02\x02\x03"
    "\x12\x16"
    "\x0a\x01t"
    "\x12\x05int32"
    "\x18\x04"
    "\x22\x02\x03\x02"
    "\x2a\x02\x01\x03"
    "\x30\x18";
const std::string kMetadata =
    "\x1a\x08"
    "\x0a\x01k"
    "\x12\x03x\0y"s;
const std::string kStored = kVersion1 + kTensors + kMetadata;

std::string Describe(const std::string& stored) {
  const DecodedManifest decoded(stored, kBlockBytes);
  const mtier_manifest& manifest = decoded.record();
  std::string text;
  for (const mtier_tensor* t : std::span(manifest.tensors, manifest.tensor_count)) {
    text += fmt::format("{} {}/{} [{}] by [{}] at {}; ", t->name, t->dtype, t->item_bytes,
                        fmt::join(t->shape, t->shape + t->rank, ","),
                        fmt::join(t->strides, t->strides + t->rank, ","), t->offset);
  }
  for (const mtier_metadata& m : std::span(manifest.metadata, manifest.metadata_count)) {
    text += std::string(m.key, m.key_length) + "=" + std::string(m.value, m.value_length);
  }
  return text;
}

testing::AssertionResult Refused(const std::string& stored, Code code, std::string_view reason,
                                 uint64_t bytes = kBlockBytes) {
  return Fails([&] { const DecodedManifest decoded(stored, bytes); }, code, {reason});
}

TEST(Manifest, Version1Opens) {
  EXPECT_EQ(Describe(kStored),
            "w float32/4 [2,3] by [3,1] at 0; t int32/4 [3,2] by [1,3] at 24; k=x\0y"s);
}

TEST(Manifest, Version1IsWhatIsWritten) {
  const uint64_t rows[] = {2, 3};
  const uint64_t columns[] = {3, 2};
  const uint64_t strides[] = {1, 3};
  const mtier_tensor w = {sizeof w, 2, "w", "float32", rows, nullptr, 0, 4};
  const mtier_tensor t = {sizeof t, 2, "t", "int32", columns, strides, 24, 4};
  const mtier_tensor* tensors[] = {&w, &t};
  const mtier_metadata entry = {"k", 1, "x\0y", 3};
  EXPECT_EQ(EncodeManifest({sizeof(mtier_manifest), 2, tensors, &entry, 1}, kBlockBytes), kStored);
}

TEST(Manifest, UnknownFieldsAreIgnored) {
  EXPECT_EQ(Describe(kStored + "\x78\x01"
                               "\x7a\x02hi"),
            Describe(kStored));
}

TEST(Manifest, AnUnknownVersionIsRefusedAsThatWhateverItHolds) {
  EXPECT_TRUE(Refused("\x08\x02" + kTensors, Code::kUnsupported, "format 2"));
  EXPECT_TRUE(
      Refused("\x08\x02"
              "\x12\x01\xff",
              Code::kUnsupported, "format 2"));
}

TEST(Manifest, DamagedOnesAreRefusedWithTheReason) {
  EXPECT_TRUE(Refused("", Code::kDataLoss, "cannot be read"));
  EXPECT_TRUE(Refused(kTensors, Code::kDataLoss, "cannot be read"));
  EXPECT_TRUE(Refused(kStored.substr(0, kStored.size() - 1), Code::kDataLoss, "cannot be read"));
  EXPECT_TRUE(Refused(kStored + "\x12\xff\xff\xff\xff\x07", Code::kDataLoss, "cannot be read"));
  EXPECT_TRUE(Refused(kStored + kTensors, Code::kDataLoss, "named twice"));
  EXPECT_TRUE(Refused(kStored + kMetadata, Code::kDataLoss, "given twice"));
  EXPECT_TRUE(Refused(kStored, Code::kDataLoss, "does not lie in", kBlockBytes - 1));
}

// An empty entry is two bytes stored, and fifty times that once parsed.
TEST(Manifest, AFloodOfEntriesIsRefusedBeforeItIsParsed) {
  for (const std::string& entry : {"\x12\0"s, "\x1a\0"s}) {
    std::string stored = kVersion1;
    for (size_t i = 0; i <= kMostEntries; ++i) stored += entry;
    EXPECT_TRUE(Refused(stored, Code::kDataLoss, "more than 1048576"));
  }
}

TEST(Manifest, WhatReadersWouldRefuseAsAFloodIsNotWritten) {
  const std::vector<mtier_metadata> entries(kMostEntries + 1);
  const mtier_manifest manifest = {sizeof manifest, 0, nullptr, entries.data(), entries.size()};
  EXPECT_TRUE(Fails([&] { EncodeManifest(manifest, 0); }, Code::kInvalidArgument, {"1048576"}));
}

TEST(Manifest, NoChangedByteGivesATensorOutsideTheBlock) {
  for (size_t at = 0; at < kStored.size(); ++at) {
    for (int value = 0; value < 0x80; ++value) {
      std::string stored = kStored;
      stored[at] = static_cast<char>(value);
      try {
        const DecodedManifest decoded(stored, kBlockBytes);
        for (const auto* t : std::span(decoded.record().tensors, decoded.record().tensor_count)) {
          if (std::count(t->shape, t->shape + t->rank, 0) > 0) continue;
          uint64_t last = 0;
          for (uint32_t d = 0; d < t->rank; ++d) last += (t->shape[d] - 1) * t->strides[d];
          EXPECT_LE(t->offset + (last + 1) * t->item_bytes, kBlockBytes) << at << " " << value;
        }
      } catch (const Failure& failure) {
        EXPECT_TRUE(failure.code() == Code::kDataLoss || failure.code() == Code::kUnsupported);
      }
    }
  }
}

}  // namespace
}  // namespace mtier::client
