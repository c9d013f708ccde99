// Part of <mtier/mtier.hpp>: shares.
#ifndef MTIER_SHARE_HPP_
#define MTIER_SHARE_HPP_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "mtier/info.hpp"

namespace mtier {

/// A tensor in a share's block.
struct Tensor {
  std::string name;
  /// As PyTorch names it: "float32", "bfloat16", "bool".
  std::string dtype;
  uint64_t item_bytes = 0;
  std::vector<uint64_t> shape;
  uint64_t offset = 0;
  /// In elements. When publishing, empty means row-major.
  std::vector<uint64_t> strides = {};  // NOLINT(readability-redundant-member-init): may be left out

  uint64_t bytes() const {
    uint64_t product = item_bytes;
    for (const uint64_t length : shape) product *= length;
    return product;
  }
};

struct Manifest {
  std::vector<Tensor> tensors;
  std::map<std::string, std::string> metadata = {};  // NOLINT(readability-redundant-member-init)
};

struct PublishOptions {
  bool replace = false;
  bool is_public = false;
  /// If false, the share ends once this client has gone and no reader holds it.
  bool keep = true;
};

/// One version of a share, held until this is destroyed.
class Share {
 public:
  const ShareInfo& info() const { return info_; }
  const Manifest& manifest() const { return manifest_; }
  /// It can be read and viewed, and not written.
  Block& block() { return block_; }
  const Block& block() const { return block_; }

  const Tensor& tensor(std::string_view name) const {
    for (const Tensor& each : manifest_.tensors) {
      if (each.name == name) return each;
    }
    throw Error(MTIER_NOT_FOUND, "the share has no tensor of that name. See its manifest");
  }
  /// The tensor's elements, with no copy.
  void* View(const Tensor& which, int device = kHost) {
    return static_cast<char*>(block_.View(device)) + which.offset;
  }
  /// Copies them, as they were published.
  void Read(const Tensor& which, void* to, const Where& where = {}) const {
    const mtier_span span = block_.Span(to, which.offset, which.bytes());
    detail::Start(mtier_read, block_.client_.get(), &span, 1, where, true);
  }

 private:
  friend class Client;
  Share(Block block, const mtier_share& c) : block_(std::move(block)), info_(*c.info) {
    for (uint32_t i = 0; i < c.manifest->tensor_count; ++i) {
      const mtier_tensor& t = *c.manifest->tensors[i];
      manifest_.tensors.push_back({t.name,
                                   t.dtype,
                                   t.item_bytes,
                                   {t.shape, t.shape + t.rank},
                                   t.offset,
                                   {t.strides, t.strides + t.rank}});
    }
    for (size_t i = 0; i < c.manifest->metadata_count; ++i) {
      const mtier_metadata& m = c.manifest->metadata[i];
      manifest_.metadata[{m.key, m.key_length}].assign(m.value, m.value_length);
    }
  }

  Block block_;
  ShareInfo info_;
  Manifest manifest_;
};

namespace detail {

inline const char* Text(const std::string& text) {
  if (text.find('\0') == std::string::npos) return text.c_str();
  throw Error(MTIER_INVALID_ARGUMENT, "a name holds a NUL, which is a control character");
}

inline uint64_t Publish(mtier_client* client, const std::string& name, mtier_block block,
                        const Manifest& manifest, const PublishOptions& options) {
  std::vector<mtier_tensor> tensors;
  std::vector<const mtier_tensor*> pointers;
  tensors.reserve(manifest.tensors.size());
  for (const Tensor& t : manifest.tensors) {
    if (!t.strides.empty() && t.strides.size() != t.shape.size()) {
      throw Error(MTIER_INVALID_ARGUMENT, "a tensor needs a stride for each dimension, or none");
    }
    tensors.push_back({sizeof(mtier_tensor), static_cast<uint32_t>(t.shape.size()), Text(t.name),
                       Text(t.dtype), t.shape.data(),
                       t.strides.empty() ? nullptr : t.strides.data(), t.offset, t.item_bytes});
    pointers.push_back(&tensors.back());
  }
  std::vector<mtier_metadata> metadata;
  metadata.reserve(manifest.metadata.size());
  for (const auto& [key, value] : manifest.metadata) {
    metadata.push_back({key.data(), key.size(), value.data(), value.size()});
  }
  const mtier_manifest c = {sizeof c, static_cast<uint32_t>(pointers.size()), pointers.data(),
                            metadata.data(), metadata.size()};
  const uint32_t flags = (options.replace ? MTIER_REPLACE : 0) |
                         (options.is_public ? MTIER_PUBLIC : 0) |
                         (options.keep ? 0 : MTIER_TRANSIENT);
  uint64_t version = 0;
  Check(mtier_publish_versioned(client, Text(name), block, &c, flags, &version));
  return version;
}

}  // namespace detail

}  // namespace mtier

#endif  // MTIER_SHARE_HPP_
