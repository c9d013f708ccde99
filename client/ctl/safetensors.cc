#include "client/ctl/safetensors.h"

#include <endian.h>
#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <unordered_set>

#include "client/ctl/safetensors_header.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr uint64_t kLengthBytes = 8;
// A manifest's limit. It is terser than the header that it is made from.
constexpr uint64_t kMaxHeaderRead = 32 * kMiB;
// The safetensors package reads no more.
constexpr uint64_t kMaxHeaderWritten = 100'000'000;
constexpr uint64_t kMaxTensorBytes = std::numeric_limits<int64_t>::max();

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

const Dtype* FindDtype(std::string_view Dtype::*side, std::string_view name) {
  const Dtype* found = std::ranges::find(kDtypes, name, side);
  return found == std::end(kDtypes) ? nullptr : found;
}

std::vector<size_t> Indices(size_t count) {
  std::vector<size_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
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

void CheckNames(const Header& header) {
  std::unordered_set<std::string_view> names;
  for (const Header::Entry& entry : header.entries) {
    if (!names.insert(entry.name).second) Refuse("tensor {} appears twice", Quote(entry.name));
    if (entry.name.find('\0') != std::string::npos) {
      Refuse("the name of tensor {} holds a NUL", Quote(entry.name));
    }
  }
}

// Takes the entry's shape.
Tensor ToTensor(Header::Entry& entry) {
  const Dtype* dtype = FindDtype(&Dtype::in_file, entry.dtype);
  if (dtype == nullptr) {
    Refuse("tensor {} has the dtype {}, which has no counterpart in PyTorch", Quote(entry.name),
           Quote(entry.dtype));
  }
  Tensor tensor{entry.name, std::string(dtype->in_manifest), dtype->item_bytes,
                std::move(entry.shape)};
  if (dtype->values_per_item > 1) {
    if (tensor.shape.empty() || tensor.shape.back() % dtype->values_per_item != 0) {
      Refuse("tensor {} is {}, which PyTorch keeps in pairs, but its last dimension is not even",
             Quote(entry.name), entry.dtype);
    }
    tensor.shape.back() /= dtype->values_per_item;
  }
  // A length of 0 excuses nothing, since the strides must fit too.
  uint64_t reach = tensor.item_bytes;
  for (const uint64_t length : tensor.shape) {
    if (length > kMaxTensorBytes / reach) {
      Refuse("the shape of tensor {} overflows", Quote(entry.name));
    }
    reach *= std::max<uint64_t>(length, 1);
  }
  if (entry.end < entry.begin || entry.end - entry.begin != tensor.bytes()) {
    Refuse("tensor {} has a shape and dtype of {} bytes, but data_offsets [{}, {}]",
           Quote(entry.name), tensor.bytes(), entry.begin, entry.end);
  }
  return tensor;
}

Layout Place(const std::vector<Header::Entry>& entries, uint64_t data_start, uint64_t file_bytes) {
  std::vector<size_t> order = Indices(entries.size());
  std::ranges::sort(order, {},
                    [&](size_t i) { return std::pair(entries[i].begin, entries[i].end); });
  Layout layout{.data_start = data_start, .file_bytes = file_bytes};
  uint64_t end = 0;
  for (const size_t i : order) {
    const Header::Entry& entry = entries[i];
    if (entry.begin < end) {
      Refuse("tensors {} and {} overlap", Quote(entries[layout.places.back().tensor].name),
             Quote(entry.name));
    }
    if (entry.begin > end) {
      Refuse("there is a gap of {} bytes before tensor {}", entry.begin - end, Quote(entry.name));
    }
    layout.places.push_back({i, data_start + entry.begin});
    end = entry.end;
  }
  const uint64_t present = file_bytes - data_start;
  if (end > present)
    Refuse("it is truncated: its tensors take {} bytes, and it has {}", end, present);
  if (end < present) Refuse("its last {} bytes belong to no tensor", present - end);
  return layout;
}

Header::Entry ToEntry(const Tensor& tensor) {
  if (tensor.name == kMetadataKey) {
    Refuse("a tensor is named {}, which the format keeps for itself", kMetadataKey);
  }
  const Dtype* dtype = FindDtype(&Dtype::in_manifest, tensor.dtype);
  if (dtype == nullptr) {
    Refuse("tensor {} has the dtype {}, which the format lacks", Quote(tensor.name),
           Quote(tensor.dtype));
  }
  if (dtype->item_bytes != tensor.item_bytes) {
    Refuse("tensor {} is {} with items of {} bytes, and not {}", Quote(tensor.name), tensor.dtype,
           tensor.item_bytes, dtype->item_bytes);
  }
  Header::Entry entry{tensor.name, std::string(dtype->in_file), tensor.shape};
  if (dtype->values_per_item > 1) {
    if (entry.shape.empty()) {
      Refuse("tensor {} is a scalar of {}, which the format lacks", Quote(tensor.name),
             tensor.dtype);
    }
    entry.shape.back() *= dtype->values_per_item;
  }
  return entry;
}

}  // namespace

bool IsSafetensorsName(std::string_view path) { return Lower(path).ends_with(".safetensors"); }

std::pair<Manifest, Layout> ReadSafetensors(const InputFile& file) try {
  const uint64_t header_bytes = HeaderBytes(file);
  std::string text(header_bytes, '\0');
  file.Read(kLengthBytes, text.data(), header_bytes);
  Header header = ParseHeader(std::move(text));
  CheckNames(header);
  Manifest manifest{.metadata = std::move(header.metadata)};
  manifest.tensors.reserve(header.entries.size());
  for (Header::Entry& entry : header.entries) manifest.tensors.push_back(ToTensor(entry));
  return {std::move(manifest), Place(header.entries, kLengthBytes + header_bytes, file.size())};
} catch (const Failure& failure) {
  if (failure.code() != Code::kInvalidArgument) throw;
  Refuse("cannot push {} as tensors: {}. Get the file again, or rename it to push its plain bytes",
         Quote(file.path()), failure.what());
}

std::pair<std::string, Layout> PlanSafetensors(const Manifest& manifest,
                                               std::string_view share) try {
  const std::vector<Tensor>& tensors = manifest.tensors;
  Header header{.metadata = manifest.metadata};
  for (const Tensor& tensor : tensors) header.entries.push_back(ToEntry(tensor));
  // The widest items go first, which aligns every tensor for readers that map the file.
  std::vector<size_t> order = Indices(tensors.size());
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return tensors[i].item_bytes; });
  uint64_t end = 0;
  for (const size_t i : order) {
    header.entries[i].begin = end;
    header.entries[i].end = end += tensors[i].bytes();
  }
  std::string text = FormatHeader(header);
  text.resize(RoundUp(text.size(), kLengthBytes), ' ');
  if (text.size() > kMaxHeaderWritten) {
    Refuse("its header would take {} bytes, and the format allows {}", text.size(),
           kMaxHeaderWritten);
  }
  const uint64_t length = htole64(text.size());
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  Layout layout{.data_start = text.size(), .file_bytes = text.size() + end};
  for (const size_t i : order) layout.places.push_back({i, text.size() + header.entries[i].begin});
  return {std::move(text), std::move(layout)};
} catch (const Failure& failure) {
  Refuse("cannot write share {} as safetensors: {}. Publish it without that, or attach it instead",
         Quote(share), failure.what());
}

}  // namespace mtier::ctl
