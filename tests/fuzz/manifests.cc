// A share's manifest, which another user may have written.
#include <algorithm>
#include <span>

#include "client/shares/manifest.h"
#include "common/sizes.h"
#include "tests/fuzz/target.h"

namespace mtier::fuzz {

void Parse(std::string_view input) {
  __extension__ using Wide = unsigned __int128;
  constexpr uint64_t kSegment = kGiB;
  const client::DecodedManifest decoded(std::string(input), kSegment);
  const mtier_manifest& manifest = decoded.record();
  for (const mtier_tensor* tensor : std::span(manifest.tensors, manifest.tensor_count)) {
    const std::span shape(tensor->shape, tensor->rank);
    if (std::ranges::count(shape, 0) > 0) continue;
    Wide last = 0;
    for (size_t at = 0; at < shape.size(); ++at) {
      last += Wide{shape[at] - 1} * tensor->strides[at];
      Require(last < kSegment, "a tensor lies in its segment");
    }
    Require(tensor->offset + (last + 1) * tensor->item_bytes <= kSegment,
            "a tensor lies in its segment");
  }
  const std::string encoded = client::EncodeManifest(manifest, kSegment);
  const client::DecodedManifest again(encoded, kSegment);
  Require(client::EncodeManifest(again.record(), kSegment) == encoded, "it is stored unchanged");
}

}  // namespace mtier::fuzz
