#include "client/ctl/pull.h"

#include "client/ctl/output_file.h"
#include "client/ctl/progress.h"
#include "client/ctl/row_major.h"
#include "client/ctl/safetensors.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

std::pair<std::string, Layout> Plan(const Manifest& manifest, const std::string& name,
                                    const std::string& path) {
  if (IsSafetensorsName(path)) return PlanSafetensors(manifest, name);
  const std::vector<Tensor>& tensors = manifest.tensors;
  if (tensors.size() != 1 || tensors[0].name != kPlainName || tensors[0].dtype != kPlainDtype ||
      tensors[0].item_bytes != 1) {
    Fail(Code::kInvalidArgument,
         "cannot write share {} to {} as plain bytes: it is not one {} tensor named \"{}\". "
         "Use a file name that ends in .safetensors",
         Quote(name), Quote(path), kPlainDtype, kPlainName);
  }
  return {"", {.places = {{0, 0}}, .file_bytes = tensors[0].bytes()}};
}

void Save(const Client& client, const Share& share, const std::string& header, const Layout& layout,
          const std::string& path) {
  OutputFile file(path, layout.file_bytes);
  file.Write(0, std::as_bytes(std::span(header)));
  Progress progress(layout.file_bytes - layout.data_start);
  RowMajorReader reader(client, share.block());
  for (const Layout::Place& place : layout.places) {
    reader.Read(share.manifest().tensors[place.tensor],
                [&](uint64_t offset, std::span<const std::byte> piece) {
                  file.Write(place.offset + offset, piece);
                  progress.Advance(piece.size());
                });
  }
  file.Commit();
}

}  // namespace

void Pull(Client& client, const std::string& name, const std::string& path) {
  const Share share = client.Attach(name);
  const auto [header, layout] = Plan(share.manifest(), name, path);
  Save(client, share, header, layout, path);
  fmt::print("Wrote {}: {} tensor{}, {}.\n", Quote(path), layout.places.size(),
             layout.places.size() == 1 ? "" : "s", FormatSize(layout.file_bytes));
}

}  // namespace mtier::ctl
