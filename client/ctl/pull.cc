// mtierctl pull: writes a share's tensors to a .safetensors file, or its plain bytes to any other.
#include "client/ctl/formatting.h"
#include "client/ctl/output_file.h"
#include "client/ctl/progress.h"
#include "client/ctl/row_major.h"
#include "client/ctl/safetensors.h"
#include "client/ctl/verbs.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

std::pair<std::string, Layout> PlanFile(const Manifest& manifest, const Arguments& args) {
  if (IsSafetensorsName(args.file)) return PlanSafetensors(manifest, args.share);
  const std::vector<Tensor>& tensors = manifest.tensors;
  if (tensors.size() != 1 || tensors[0].name != kPlainName || tensors[0].dtype != kPlainDtype ||
      tensors[0].item_bytes != 1) {
    Fail(Code::kInvalidArgument,
         "cannot write share {} to {} as plain bytes: it is not one {} tensor named \"{}\". "
         "Use a file name that ends in .safetensors",
         Quote(args.share), Quote(args.file), kPlainDtype, kPlainName);
  }
  return {"", {.order = {0}, .file_bytes = tensors[0].bytes()}};
}

void WriteTensors(const Client& client, const Share& share, const Layout& layout,
                  OutputFile& file) {
  Progress progress(layout.file_bytes - layout.data_start);
  for (uint64_t start = layout.data_start; const size_t i : layout.order) {
    const Tensor& tensor = share.manifest().tensors[i];
    ReadRowMajor(client, share.block(), tensor, [&](uint64_t offset, auto piece) {
      file.Write(start + offset, piece);
      progress.Advance(piece.size());
    });
    start += tensor.bytes();
  }
  file.Commit();
}

}  // namespace

void Pull(Client& client, const Arguments& args) {
  const Share share = client.Attach(args.share);
  const auto [header, layout] = PlanFile(share.manifest(), args);
  OutputFile file(args.file, layout.file_bytes);
  file.Write(0, std::as_bytes(std::span(header)));
  WriteTensors(client, share, layout, file);
  fmt::print("Wrote {}: {}, {}.\n", Quote(args.file), Count(layout.order.size(), "tensor"),
             FormatSize(layout.file_bytes));
}

}  // namespace mtier::ctl
