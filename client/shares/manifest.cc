#include "client/shares/manifest.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <span>
#include <unordered_set>

#include "client/base/guard.h"
#include "common/failure.h"
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::client {
namespace {

constexpr uint32_t kFormatVersion = 1;
constexpr int kMaxRank = 64;
constexpr uint64_t kMaxItemBytes = 256;
// Of tensors and metadata together. An entry of two bytes takes a hundred once it is parsed, so the
// limit on bytes alone would let a publisher take gigabytes of each reader's memory.
constexpr size_t kMaxEntries = size_t{1} << 20;

bool IsText(std::string_view text) { return ValidUtf8(text) == text; }
bool IsName(std::string_view text) { return text.find('\0') == std::string::npos && IsText(text); }

// Whether the strides put the elements side by side, in some order of the dimensions.
bool IsDense(const v1::Tensor& tensor) {
  std::vector<std::pair<uint64_t, uint64_t>> steps;
  for (int d = 0; d < tensor.strides_size(); ++d) {
    if (tensor.shape(d) > 1) steps.emplace_back(tensor.strides(d), tensor.shape(d));
  }
  std::sort(steps.begin(), steps.end());
  uint64_t expected = 1;
  for (const auto& [stride, length] : steps) {
    if (stride != expected) return false;
    expected *= length;
  }
  return true;
}

// What is wrong with it, or null.
const char* FindFlaw(const v1::Tensor& tensor, uint64_t bytes) {
  if (!IsName(tensor.name()) || !IsName(tensor.dtype())) return "its name or dtype is not text";
  if (tensor.item_bytes() == 0 || tensor.item_bytes() > kMaxItemBytes) {
    return "its elements must have 1 to 256 bytes";
  }
  if (tensor.shape_size() > kMaxRank) return "it has more than 64 dimensions";
  const auto& strides = tensor.strides();
  if ((!strides.empty() && strides.size() != tensor.shape_size()) ||
      std::any_of(strides.begin(), strides.end(), [](uint64_t s) { return s > kMaxBytes; })) {
    return "its strides do not fit its shape";
  }
  uint64_t reach = tensor.item_bytes();  // the size that it would have with no empty dimension
  bool empty = false;
  for (const uint64_t length : tensor.shape()) {
    if (length > kMaxBytes / reach) return "its shape is larger than 1 PiB";
    reach *= std::max<uint64_t>(length, 1);
    empty = empty || length == 0;
  }
  if (!empty && !IsDense(tensor)) return "its strides leave gaps or overlap";
  if (tensor.offset() % tensor.item_bytes() != 0)
    return "its offset is not aligned to its elements";
  if (tensor.offset() > bytes || (empty ? 0 : reach) > bytes - tensor.offset()) {
    return "it does not lie in the block";
  }
  return nullptr;
}

// The same, of the whole; or "".
std::string FindFlaw(const v1::Manifest& manifest, uint64_t bytes) {
  std::unordered_set<std::string_view> seen;
  for (const v1::Tensor& tensor : manifest.tensors()) {
    const char* flaw =
        seen.insert(tensor.name()).second ? FindFlaw(tensor, bytes) : "it is named twice";
    if (flaw != nullptr) return fmt::format("tensor {}: {}", Quote(tensor.name()), flaw);
  }
  seen.clear();
  for (const v1::Metadata& entry : manifest.metadata()) {
    if (!seen.insert(entry.key()).second || !IsText(entry.key()) || !IsText(entry.value())) {
      return fmt::format("metadata {}: it is given twice, or is not UTF-8", Quote(entry.key()));
    }
  }
  return "";
}

void CheckManifestSize(uint64_t size) {
  if (size <= kMaxManifestBytes) return;
  Fail(Code::kInvalidArgument,
       "the names, shapes and metadata of this share pass the limit of {}. Publish it in parts, "
       "and large values as tensors",
       FormatSize(kMaxManifestBytes));
}

// `total` counts the text that has been copied, so that a huge manifest is refused before it all
// is.
std::string CountedCopy(std::string_view text, uint64_t& total) {
  CheckManifestSize(text.size());
  CheckManifestSize(total += text.size() + 1);
  return std::string(text);
}

void EncodeTensor(const mtier_tensor& given, v1::Tensor& tensor, uint64_t& total) {
  CheckStruct(given);
  if (given.name == nullptr || given.dtype == nullptr ||
      (given.rank > 0 && given.shape == nullptr)) {
    Fail(Code::kInvalidArgument, "a tensor of the manifest lacks its name, dtype or shape");
  }
  tensor.set_name(CountedCopy(given.name, total));
  tensor.set_dtype(CountedCopy(given.dtype, total));
  tensor.set_item_bytes(std::min(given.item_bytes, kMaxItemBytes + 1));
  tensor.set_offset(given.offset);
  const size_t rank = std::min<size_t>(given.rank, kMaxRank + 1);
  tensor.mutable_shape()->Add(given.shape, given.shape + rank);
  if (given.strides != nullptr) tensor.mutable_strides()->Add(given.strides, given.strides + rank);
}

// What can be learnt of a stored manifest without taking memory.
struct Outline {
  uint32_t version = 0;
  size_t entries = 0;
  bool whole = false;  // if not, the entries are not all counted
};

Outline ScanOutline(const std::string& encoded) {
  using Wire = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(encoded.data()),
                                               static_cast<int>(encoded.size()));
  const uint32_t version =
      Wire::MakeTag(v1::Manifest::kFormatVersionFieldNumber, Wire::WIRETYPE_VARINT);
  Outline outline;
  while (const uint32_t tag = input.ReadTag()) {
    if (!(tag == version ? input.ReadVarint32(&outline.version) : Wire::SkipField(&input, tag)))
      return outline;
    const int field = Wire::GetTagFieldNumber(tag);
    if (field == v1::Manifest::kTensorsFieldNumber || field == v1::Manifest::kMetadataFieldNumber) {
      ++outline.entries;
    }
  }
  outline.whole = input.ConsumedEntireMessage();
  return outline;
}

[[noreturn]] void FailDamaged(std::string_view flaw) {
  Fail(Code::kDataLoss, "the share's manifest is damaged ({}). Publish it again", flaw);
}

void FillRowMajorStrides(v1::Tensor& tensor) {
  if (!tensor.strides().empty()) return;
  tensor.mutable_strides()->Resize(tensor.shape_size(), 1);
  for (int d = tensor.shape_size() - 1; d > 0; --d) {
    tensor.set_strides(d - 1, tensor.strides(d) * std::max<uint64_t>(tensor.shape(d), 1));
  }
}

}  // namespace

std::string EncodeManifest(const mtier_manifest& manifest, uint64_t bytes) {
  CheckStruct(manifest);
  if (manifest.metadata_count > kMaxEntries ||
      manifest.tensor_count > kMaxEntries - manifest.metadata_count) {
    Fail(Code::kInvalidArgument,
         "cannot publish {} tensors and {} keys of metadata: the limit is {} together. Publish it "
         "in parts",
         manifest.tensor_count, manifest.metadata_count, kMaxEntries);
  }
  v1::Manifest encoded;
  encoded.set_format_version(kFormatVersion);
  uint64_t total = 0;
  for (const auto* tensor :
       CheckedArray(manifest.tensors, manifest.tensor_count, kMaxEntries, "tensors")) {
    EncodeTensor(*Required(tensor, "a tensor of the manifest"), *encoded.add_tensors(), total);
  }
  for (const auto& given :
       CheckedArray(manifest.metadata, manifest.metadata_count, kMaxEntries, "metadata")) {
    if ((given.key == nullptr && given.key_length > 0) ||
        (given.value == nullptr && given.value_length > 0)) {
      Fail(Code::kInvalidArgument, "a key or value of the manifest's metadata is NULL");
    }
    v1::Metadata& entry = *encoded.add_metadata();
    entry.set_key(CountedCopy({given.key, given.key_length}, total));
    entry.set_value(CountedCopy({given.value, given.value_length}, total));
  }
  if (const std::string flaw = FindFlaw(encoded, bytes); !flaw.empty()) {
    Fail(Code::kInvalidArgument, "cannot publish {}", flaw);
  }
  CheckManifestSize(encoded.ByteSizeLong());
  return encoded.SerializeAsString();
}

DecodedManifest::DecodedManifest(const std::string& encoded, uint64_t bytes) {
  const Outline outline = ScanOutline(encoded);
  if (outline.version > kFormatVersion) {
    Fail(Code::kUnsupported,
         "the share is in format {}, and libmtier {} reads format {}. Upgrade it", outline.version,
         MTIER_VERSION, kFormatVersion);
  }
  if (outline.entries > kMaxEntries)
    FailDamaged(fmt::format("it has more than {} entries", kMaxEntries));
  if (outline.version == 0 || !outline.whole || !manifest_.ParseFromString(encoded))
    FailDamaged("it cannot be read");
  if (const std::string flaw = FindFlaw(manifest_, bytes); !flaw.empty()) FailDamaged(flaw);
  tensors_.reserve(manifest_.tensors_size());
  for (v1::Tensor& tensor : *manifest_.mutable_tensors()) {
    FillRowMajorStrides(tensor);
    tensors_.push_back({sizeof(mtier_tensor), static_cast<uint32_t>(tensor.shape_size()),
                        tensor.name().c_str(), tensor.dtype().c_str(), tensor.shape().data(),
                        tensor.strides().data(), tensor.offset(), tensor.item_bytes()});
    pointers_.push_back(&tensors_.back());
  }
  for (const v1::Metadata& entry : manifest_.metadata()) {
    metadata_.push_back(
        {entry.key().data(), entry.key().size(), entry.value().data(), entry.value().size()});
  }
  record_.tensor_count = pointers_.size();
  record_.tensors = pointers_.data();
  record_.metadata = metadata_.data();
  record_.metadata_count = metadata_.size();
}

}  // namespace mtier::client
