#include "client/ctl/safetensors_header.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/failure.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxKeys = 500'000;  // of tensors and metadata together
constexpr size_t kMaxRank = 64;
constexpr int kMaxUnknownDepth = 16;
constexpr size_t kMaxReasonBytes = 200;

// Takes the parser's events, since a tree would hide duplicate keys and could be fifty times the
// size of its text. The first event out of place ends the parse.
class HeaderReader final : public nlohmann::json_sax<Json> {
 public:
  Header Take() { return std::move(header_); }

  bool start_object(size_t) override {
    if (Skips(1)) return true;
    if (at_ == At::kStart) return Go(At::kNames);
    if (at_ == At::kMetadata) return Go(At::kMetadataKeys);
    Expect(At::kTensor);
    return Go(At::kFields);
  }
  bool end_object() override {
    if (Skips(-1)) return true;
    for (size_t i = 0; at_ == At::kFields && i < kFields.size(); ++i) {
      if (!seen_.at(i)) Refuse("tensor {} has no {}", Name(), kFields.at(i).first);
    }
    return Go(At::kNames);
  }
  bool start_array(size_t) override {
    if (Skips(1)) return true;
    if (at_ == At::kShape) return Go(At::kLengths);
    Expect(At::kOffsets);
    return Go(At::kBegin);
  }
  bool end_array() override {
    if (Skips(-1)) return true;
    if (at_ != At::kLengths) Expect(At::kAfterOffsets);
    return Go(At::kFields);
  }
  bool key(std::string& key) override {
    if (at_ == At::kUnknown) return true;
    if (at_ == At::kFields) return Field(key);
    if (at_ == At::kNames && key == kMetadataKey) {
      if (std::exchange(has_metadata_, true)) Refuse("{} appears twice", kMetadataKey);
      return Go(At::kMetadata);
    }
    if (header_.entries.size() + header_.metadata.size() == kMaxKeys) {
      Refuse("it has more than {} tensors and metadata keys", kMaxKeys);
    }
    if (at_ == At::kMetadataKeys) {
      if (header_.metadata.contains(key)) Refuse("the metadata key {} appears twice", Quote(key));
      metadata_key_ = key;
      return Go(At::kMetadataValue);
    }
    header_.entries.push_back({.name = key});
    seen_ = {};
    return Go(At::kTensor);
  }
  bool string(std::string& text) override {
    if (Skips(0)) return true;
    if (at_ == At::kMetadataValue) {
      header_.metadata.emplace(std::move(metadata_key_), text);
      return Go(At::kMetadataKeys);
    }
    Expect(At::kDtype);
    header_.entries.back().dtype = text;
    return Go(At::kFields);
  }
  bool number_unsigned(uint64_t number) override {
    if (Skips(0)) return true;
    if (at_ != At::kLengths && at_ != At::kBegin) Expect(At::kEnd);
    Header::Entry& entry = header_.entries.back();
    if (at_ == At::kLengths) {
      entry.shape.push_back(number);
      if (entry.shape.size() <= kMaxRank) return true;
      Refuse("tensor {} has more than {} dimensions", Name(), kMaxRank);
    }
    (at_ == At::kBegin ? entry.begin : entry.end) = number;
    return Go(at_ == At::kBegin ? At::kEnd : At::kAfterOffsets);
  }
  bool null() override { return at_ == At::kMetadata ? Go(At::kNames) : Other(); }
  bool boolean(bool) override { return Other(); }
  bool number_integer(int64_t) override { return Other(); }
  bool number_float(double, const std::string&) override { return Other(); }
  bool binary(Json::binary_t&) override { return Other(); }

  bool parse_error(size_t position, const std::string&, const Json::exception& error) override {
    // The reason stands between the parser's own position and a copy of the whole token.
    std::string_view reason = Prefix(error.what(), 2 * kMaxReasonBytes);
    reason = reason.substr(0, reason.find("; last read"));
    const size_t dash = reason.find(" - ");
    reason.remove_prefix(dash != std::string_view::npos ? dash + 3 : reason.find(' ') + 1);
    Refuse("its header is not JSON at byte {}: {}", position,
           Printable(Prefix(reason, kMaxReasonBytes)));
  }

 private:
  // What must come next.
  enum class At : uint8_t {
    kStart,
    kNames,
    kMetadata,
    kMetadataKeys,
    kMetadataValue,
    kTensor,
    kFields,
    kDtype,
    kShape,
    kLengths,
    kOffsets,
    kBegin,
    kEnd,
    kAfterOffsets,
    kUnknown
  };
  static constexpr std::array<std::pair<std::string_view, At>, 3> kFields = {
      {{"dtype", At::kDtype}, {"shape", At::kShape}, {"data_offsets", At::kOffsets}}};

  template <typename... Args>
  [[noreturn]] static void Refuse(fmt::format_string<Args...> format, Args&&... args) {
    Fail(Code::kInvalidArgument, format, std::forward<Args>(args)...);
  }
  std::string Name() const { return Quote(header_.entries.back().name); }
  bool Go(At next) {
    at_ = next;
    return true;
  }

  bool Field(const std::string& key) {
    for (size_t i = 0; i < kFields.size(); ++i) {
      if (key != kFields.at(i).first) continue;
      if (std::exchange(seen_.at(i), true)) Refuse("tensor {} has its {} twice", Name(), key);
      return Go(kFields.at(i).second);
    }
    return Go(At::kUnknown);
  }

  // Passes over a field that the format does not name, as the safetensors package does.
  bool Skips(int deeper) {
    if (at_ != At::kUnknown) return false;
    unknown_depth_ += deeper;
    if (unknown_depth_ > kMaxUnknownDepth) Refuse("tensor {} is nested too deeply", Name());
    if (unknown_depth_ == 0) at_ = At::kFields;
    return true;
  }
  bool Other() {
    Expect(At::kUnknown);
    return Skips(0);
  }

  void Expect(At wanted) const {
    if (at_ == wanted) return;
    switch (at_) {
      case At::kStart:
        Refuse("its header is not a JSON object");
      case At::kMetadata:
        Refuse("{} is not an object", kMetadataKey);
      case At::kMetadataValue:
        Refuse("the metadata value of {} is not text", Quote(metadata_key_));
      case At::kTensor:
        Refuse("tensor {} is not an object", Name());
      case At::kDtype:
        Refuse("the dtype of tensor {} is not text", Name());
      case At::kShape:
      case At::kLengths:
        Refuse("the shape of tensor {} is not a list of unsigned 64-bit integers", Name());
      default:
        Refuse("the data_offsets of tensor {} are not two unsigned 64-bit integers", Name());
    }
  }

  Header header_;
  At at_ = At::kStart;
  std::array<bool, kFields.size()> seen_{};
  bool has_metadata_ = false;
  std::string metadata_key_;
  int unknown_depth_ = 0;
};

// The parser's error messages copy the white space before a fault several times, with eight bytes
// for each tab or line end.
void FlattenWhiteSpace(std::string& text) {
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      quoted = !quoted;
    } else if (quoted && text[i] == '\\') {
      ++i;
    } else if (!quoted && (text[i] == '\n' || text[i] == '\r' || text[i] == '\t')) {
      text[i] = ' ';
    }
  }
}

}  // namespace

Header ParseHeader(std::string text) {
  // The parser would take a NUL for the end.
  if (const size_t nul = text.find('\0'); nul != std::string::npos) {
    Fail(Code::kInvalidArgument, "its header is not JSON at byte {}: a NUL", nul + 1);
  }
  FlattenWhiteSpace(text);
  HeaderReader reader;
  Json::sax_parse(text, &reader);
  return reader.Take();
}

// Joined by hand, since adding a key to an ordered_json searches all the others.
std::string FormatHeader(const Header& header) {
  std::vector<std::string> members;
  if (!header.metadata.empty()) {
    members.push_back(fmt::format("\"{}\":{}", kMetadataKey, Json(header.metadata).dump()));
  }
  for (const Header::Entry& entry : header.entries) {
    members.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  Json(entry.name).dump(), entry.dtype, fmt::join(entry.shape, ","),
                                  entry.begin, entry.end));
  }
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

}  // namespace mtier::ctl
