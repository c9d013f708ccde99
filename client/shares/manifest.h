// A share's manifest, between its stored form and the C ABI's.
#pragma once

#include <string>
#include <vector>

#include "mtier/mtier.h"
#include "mtier/v1/manifest.pb.h"

namespace mtier::client {

/// Throws Failure unless it is well formed, and its tensors lie in `bytes`.
std::string EncodeManifest(const mtier_manifest& manifest, uint64_t bytes);

/// Another process wrote it, perhaps another user's, so it is checked again.
class DecodedManifest {
 public:
  DecodedManifest(const std::string& encoded, uint64_t bytes);
  DecodedManifest(const DecodedManifest&) = delete;
  DecodedManifest& operator=(const DecodedManifest&) = delete;

  /// Points into this.
  const mtier_manifest& record() const { return record_; }

 private:
  v1::Manifest manifest_;
  std::vector<mtier_tensor> tensors_;
  std::vector<const mtier_tensor*> pointers_;
  std::vector<mtier_metadata> metadata_;
  mtier_manifest record_ = MTIER_MANIFEST_INIT;
};

}  // namespace mtier::client
