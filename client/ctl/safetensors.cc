#include "client/ctl/safetensors.h"

#include <endian.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kMetadataKey = "__metadata__";
constexpr uint64_t kLengthBytes = 8;
// The limit of a manifest, which is smaller than the header that it is made from.
constexpr uint64_t kMaxHeaderRead = 32 * kMiB;
// The safetensors package reads no more.
constexpr uint64_t kMaxHeaderWritten = 100'000'000;
constexpr size_t kMaxKeys = 500'000;  // of tensors and metadata together
constexpr size_t kMaxRank = 64;
constexpr int kMaxUnknownDepth = 16;
constexpr size_t kMaxReasonBytes = 200;

struct Dtype {
  std::string_view in_file, in_manifest;
  uint64_t item_bytes;
  // A file's last dimension counts values, where PyTorch's counts items.
  uint64_t values_per_item = 1;
};

constexpr Dtype kDtypes[] = {
    {"BOOL", "bool", 1},
    {"U8", "uint8", 1},
    {"I8", "int8", 1},
    {"U16", "uint16", 2},
    {"I16", "int16", 2},
    {"U32", "uint32", 4},
    {"I32", "int32", 4},
    {"U64", "uint64", 8},
    {"I64", "int64", 8},
    {"F4", "float4_e2m1fn_x2", 1, 2},
    {"F8_E4M3", "float8_e4m3fn", 1},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz", 1},
    {"F8_E5M2", "float8_e5m2", 1},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz", 1},
    {"F8_E8M0", "float8_e8m0fnu", 1},
    {"F16", "float16", 2},
    {"BF16", "bfloat16", 2},
    {"F32", "float32", 4},
    {"F64", "float64", 8},
    {"C64", "complex64", 8},
};

template <typename... Args>
[[noreturn]] void Refuse(fmt::format_string<Args...> format, Args&&... args) {
  Fail(Code::kInvalidArgument, format, std::forward<Args>(args)...);
}

std::vector<size_t> Indices(size_t count) {
  std::vector<size_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

struct Header {
  Manifest manifest;                                // with dtypes and shapes as the file gives them
  std::vector<std::vector<uint64_t>> data_offsets;  // of each tensor
};

// Takes the parser's events, since a tree would hide duplicate keys and could be fifty times the
// size of its text. The first event out of place ends the parse.
class HeaderReader final : public nlohmann::json_sax<Json> {
 public:
  explicit HeaderReader(Header& header) : header_(header) {}

  bool null() override { return Value(nullptr); }
  bool boolean(bool value) override { return Value(value); }
  bool number_integer(int64_t value) override { return Value(value); }
  bool number_unsigned(uint64_t value) override { return Value(value); }
  bool number_float(double value, const std::string&) override { return Value(value); }
  bool string(std::string& value) override { return Value(value); }
  bool binary(Json::binary_t& value) override { return Value(value); }
  bool start_object(size_t) override { return Value(Json::object()) && ++depth_ > 0; }
  bool start_array(size_t) override { return Value(Json::array()) && ++depth_ > 0; }
  bool end_array() override { return --depth_ > 0; }

  bool end_object() override {
    if (--depth_ != kInHeader || InMetadata()) return true;
    for (const char* field : {"dtype", "shape", "data_offsets"}) {
      if (!fields_.contains(field)) Refuse("tensor {} has no {}", Quote(name_), field);
    }
    if (header_.data_offsets.back().size() != 2) RefuseField("data_offsets");
    return true;
  }

  bool key(std::string& key) override {
    if (depth_ == kInHeader) {
      name_ = key;
      fields_.clear();
      if (InMetadata() && std::exchange(has_metadata_, true)) Refuse("{} appears twice", key);
    } else if (depth_ == kInEntry) {
      field_ = key;
      const bool known = !InMetadata() && (key == "dtype" || IsList());
      if (known && !fields_.insert(key).second) {
        Refuse("tensor {} has its {} twice", Quote(name_), key);
      }
    }
    return true;
  }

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
  // Depths. An entry is a tensor or the metadata.
  static constexpr int kInHeader = 1;
  static constexpr int kInEntry = 2;

  bool InMetadata() const { return name_ == kMetadataKey; }
  bool IsList() const { return field_ == "shape" || field_ == "data_offsets"; }

  // An object or array comes here empty, when it starts.
  bool Value(const Json& value) {
    auto& [tensors, metadata] = header_.manifest;
    if (depth_ == 0) {
      if (!value.is_object()) Refuse("its header is not a JSON object");
    } else if (depth_ > kInHeader && !InMetadata()) {
      FieldValue(tensors.back(), value);
    } else if (depth_ > kInHeader) {
      if (!value.is_string()) Refuse("the metadata value of {} is not text", Quote(field_));
      if (metadata.contains(field_)) Refuse("the metadata key {} appears twice", Quote(field_));
      value.get_to(metadata[field_]);
    } else if (InMetadata()) {
      if (!value.is_object() && !value.is_null()) Refuse("{} is not an object", kMetadataKey);
    } else {
      if (!value.is_object()) Refuse("tensor {} is not an object", Quote(name_));
      tensors.push_back({name_});
      header_.data_offsets.emplace_back();
    }
    if (tensors.size() + metadata.size() <= kMaxKeys) return true;
    Refuse("it has more than {} tensors and metadata keys", kMaxKeys);
  }

  // A field that the format does not name is ignored, as the safetensors package does.
  void FieldValue(Tensor& tensor, const Json& value) {
    if (field_ == "dtype") {
      if (!value.is_string()) Refuse("the dtype of tensor {} is not text", Quote(name_));
      value.get_to(tensor.dtype);
    } else if (IsList()) {
      if (depth_ == kInEntry ? !value.is_array() : !value.is_number_unsigned()) RefuseField(field_);
      auto& list = field_ == "shape" ? tensor.shape : header_.data_offsets.back();
      if (depth_ > kInEntry) list.push_back(value.get<uint64_t>());
      if (header_.data_offsets.back().size() > 2) RefuseField(field_);
      if (list.size() > kMaxRank) {
        Refuse("tensor {} has more than {} dimensions", Quote(name_), kMaxRank);
      }
    } else if (value.is_structured() && depth_ - kInEntry >= kMaxUnknownDepth) {
      Refuse("tensor {} is nested too deeply", Quote(name_));
    }
  }

  [[noreturn]] void RefuseField(std::string_view field) const {
    Refuse("the {} of tensor {} {} unsigned 64-bit integers", field, Quote(name_),
           field == "shape" ? "is not a list of" : "are not two");
  }

  Header& header_;
  int depth_ = 0;                 // the objects and arrays that are open
  std::string name_, field_;      // the last keys at kInHeader and kInEntry
  std::set<std::string> fields_;  // those that this tensor has given
  bool has_metadata_ = false;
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

uint64_t HeaderBytes(const InputFile& file) {
  if (file.size() < kLengthBytes) {
    Refuse("it is truncated: {} bytes are too few to give a header's length", file.size());
  }
  uint64_t length = 0;
  file.Read(0, &length, kLengthBytes);
  length = le64toh(length);
  if (length > file.size() - kLengthBytes) {
    Refuse("it is truncated, or of another format: its header claims {} bytes, and {} follow",
           length, file.size() - kLengthBytes);
  }
  if (length > kMaxHeaderRead) {
    Refuse("its header of {} bytes is over the limit of {}", length, FormatSize(kMaxHeaderRead));
  }
  return length;
}

Header ReadHeader(const InputFile& file, uint64_t bytes) {
  std::string text(bytes, '\0');
  file.Read(kLengthBytes, text.data(), bytes);
  // The parser would take a NUL for the end.
  if (const size_t nul = text.find('\0'); nul != std::string::npos) {
    Refuse("its header is not JSON at byte {}: a NUL", nul + 1);
  }
  FlattenWhiteSpace(text);
  Header header;
  HeaderReader reader(header);
  Json::sax_parse(text, &reader);
  return header;
}

// Turns the file's dtype and shape into PyTorch's, and checks them against the data_offsets.
void ConvertTensor(Tensor& tensor, uint64_t begin, uint64_t end) {
  const Dtype* dtype = std::ranges::find(kDtypes, tensor.dtype, &Dtype::in_file);
  if (dtype == std::end(kDtypes)) {
    Refuse("tensor {} has the dtype {}, which has no counterpart in PyTorch", Quote(tensor.name),
           Quote(tensor.dtype));
  }
  if (dtype->values_per_item > 1) {
    if (tensor.shape.empty() || tensor.shape.back() % dtype->values_per_item != 0) {
      Refuse("tensor {} is {}, which PyTorch keeps in pairs, but its last dimension is not even",
             Quote(tensor.name), tensor.dtype);
    }
    tensor.shape.back() /= dtype->values_per_item;
  }
  tensor.dtype = dtype->in_manifest;
  tensor.item_bytes = dtype->item_bytes;
  // An empty tensor is checked too, since its strides must fit.
  uint64_t stride = tensor.item_bytes;
  for (const uint64_t length : tensor.shape) {
    if (length > INT64_MAX / stride) Refuse("the shape of tensor {} overflows", Quote(tensor.name));
    stride *= std::max<uint64_t>(length, 1);
  }
  if (end < begin || end - begin != tensor.bytes()) {
    Refuse("tensor {} has a shape and dtype of {} bytes, but data_offsets [{}, {}]",
           Quote(tensor.name), tensor.bytes(), begin, end);
  }
}

// Returns the tensors' order in the file, and checks that they fill `data_bytes` exactly.
std::vector<size_t> FileOrder(const Header& header, uint64_t data_bytes) {
  std::vector<size_t> order = Indices(header.data_offsets.size());
  std::ranges::sort(
      order, {}, [&](size_t i) -> const auto& { return header.data_offsets[i]; });
  uint64_t end = 0;
  std::string_view previous;
  for (const size_t i : order) {
    const std::string& name = header.manifest.tensors[i].name;
    const uint64_t begin = header.data_offsets[i][0];
    if (begin < end) Refuse("tensors {} and {} overlap", Quote(previous), Quote(name));
    if (begin > end)
      Refuse("there is a gap of {} bytes before tensor {}", begin - end, Quote(name));
    end = header.data_offsets[i][1];
    previous = name;
  }
  if (end > data_bytes) {
    Refuse("it is truncated: its tensors take {} bytes, and it has {}", end, data_bytes);
  }
  if (end < data_bytes) Refuse("its last {} bytes belong to no tensor", data_bytes - end);
  return order;
}

// A tensor's member of the header.
std::string FormatEntry(const Tensor& tensor, uint64_t begin) {
  if (tensor.name == kMetadataKey) {
    Refuse("a tensor is named {}, which the format keeps for itself", kMetadataKey);
  }
  const Dtype* dtype = std::ranges::find(kDtypes, tensor.dtype, &Dtype::in_manifest);
  if (dtype == std::end(kDtypes)) {
    Refuse("tensor {} has the dtype {}, which the format lacks", Quote(tensor.name),
           Quote(tensor.dtype));
  }
  if (dtype->item_bytes != tensor.item_bytes) {
    Refuse("tensor {} is {} with items of {} bytes, and not {}", Quote(tensor.name), tensor.dtype,
           tensor.item_bytes, dtype->item_bytes);
  }
  std::vector<uint64_t> shape = tensor.shape;
  if (dtype->values_per_item > 1 && shape.empty()) {
    Refuse("tensor {} is a scalar of {}, which the format lacks", Quote(tensor.name), tensor.dtype);
  }
  if (!shape.empty()) shape.back() *= dtype->values_per_item;
  return fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                     Json(tensor.name).dump(), dtype->in_file, fmt::join(shape, ","), begin,
                     begin + tensor.bytes());
}

}  // namespace

bool IsSafetensorsName(std::string_view path) { return Lower(path).ends_with(".safetensors"); }

std::pair<Manifest, Layout> ReadSafetensors(const InputFile& file) try {
  const uint64_t data_start = kLengthBytes + HeaderBytes(file);
  Header header = ReadHeader(file, data_start - kLengthBytes);
  std::set<std::string_view> names;
  for (auto offsets = header.data_offsets.begin(); Tensor & tensor : header.manifest.tensors) {
    if (!names.insert(tensor.name).second) Refuse("tensor {} appears twice", Quote(tensor.name));
    if (tensor.name.find('\0') != std::string::npos) {
      Refuse("the name of tensor {} holds a NUL", Quote(tensor.name));
    }
    ConvertTensor(tensor, offsets->front(), offsets->back());
    ++offsets;
  }
  Layout layout = {FileOrder(header, file.size() - data_start), data_start, file.size()};
  return {std::move(header.manifest), std::move(layout)};
} catch (const Failure& failure) {
  if (failure.code() != Code::kInvalidArgument) throw;
  Refuse("cannot push {} as tensors: {}. Get the file again, or rename it to push its plain bytes",
         Quote(file.path()), failure.what());
}

std::pair<std::string, Layout> PlanSafetensors(const Manifest& manifest,
                                               std::string_view share) try {
  const std::vector<Tensor>& tensors = manifest.tensors;
  // The widest items go first, which aligns every tensor for readers that map the file.
  std::vector<size_t> order = Indices(tensors.size());
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return tensors[i].item_bytes; });
  // Joined by hand, since adding a key to an ordered_json searches all the others.
  std::vector<std::string> members(tensors.size());
  uint64_t end = 0;
  for (const size_t i : order) {
    members[i] = FormatEntry(tensors[i], std::exchange(end, end + tensors[i].bytes()));
  }
  if (!manifest.metadata.empty()) {
    members.insert(members.begin(),
                   fmt::format("\"{}\":{}", kMetadataKey, Json(manifest.metadata).dump()));
  }
  std::string text = fmt::format("{{{}}}", fmt::join(members, ","));
  text.resize(RoundUp(text.size(), kLengthBytes), ' ');
  if (text.size() > kMaxHeaderWritten) {
    Refuse("its header would take {} bytes, and the format allows {}", text.size(),
           kMaxHeaderWritten);
  }
  const uint64_t length = htole64(text.size());
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  return {text, {std::move(order), text.size(), text.size() + end}};
} catch (const Failure& failure) {
  Refuse("cannot write share {} as safetensors: {}. Publish it without that, or attach it instead",
         Quote(share), failure.what());
}

}  // namespace mtier::ctl
