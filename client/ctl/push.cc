#include "client/ctl/push.h"

#include <algorithm>
#include <array>

#include "client/ctl/progress.h"
#include "client/ctl/safetensors.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr uint64_t kTensorAlignment = 256;
constexpr uint64_t kChunkBytes = 1 * kMiB;

// Publishing checks all this too, but only after the copy.
void CheckName(const Client& client, const std::string& name, bool replace) {
  if (name.find('/') != std::string::npos) {
    Fail(Code::kInvalidArgument,
         "cannot publish {}: a share's name has no slash. The order is: mtierctl push FILE NAME",
         Quote(name));
  }
  const std::optional<ShareInfo> taken = client.FindShare(name);
  if (!taken || replace) return;
  Fail(Code::kAlreadyExists,
       "share {} already exists, with {} in bank {}. Add --replace, or choose another name",
       Quote(name), FormatSize(taken->size_bytes), Quote(taken->bank));
}

std::pair<Manifest, Layout> Describe(const InputFile& file) {
  if (IsSafetensorsName(file.path())) return ReadSafetensors(file);
  return {{.tensors = {{kPlainName, kPlainDtype, 1, {file.size()}}}},
          {.places = {{0, 0}}, .file_bytes = file.size()}};
}

// Gives each tensor its offset, and returns the block's size.
uint64_t Arrange(Manifest& manifest, const Layout& layout) {
  uint64_t end = 0;
  for (const Layout::Place& place : layout.places) {
    Tensor& tensor = manifest.tensors[place.tensor];
    if (tensor.bytes() == 0) continue;
    tensor.offset = RoundUp(end, kTensorAlignment);
    end = tensor.offset + tensor.bytes();
  }
  return end;
}

// A buffer that outlives its transfer, also when an error unwinds the stack.
struct Chunk {
  ~Chunk() {
    try {
      transfer.Wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the copy has failed already
    }
  }

  std::vector<std::byte> bytes = std::vector<std::byte>(kChunkBytes);
  Transfer transfer;
};

// Reads one chunk of the file while the one before is scattered among its tensors.
void Copy(const InputFile& file, const Manifest& manifest, const Layout& layout,
          const Client& client, const Block& block) {
  Progress progress(layout.file_bytes - layout.data_start);
  std::array<Chunk, 2> chunks;
  auto place = layout.places.begin();
  size_t turn = 0;
  for (uint64_t start = layout.data_start; start < layout.file_bytes; start += kChunkBytes) {
    const uint64_t end = std::min(start + kChunkBytes, layout.file_bytes);
    Chunk& chunk = chunks.at(turn++ % chunks.size());
    chunk.transfer.Wait();
    file.Read(start, chunk.bytes.data(), end - start);
    std::vector<mtier_span> spans;
    for (uint64_t at = start; at < end;) {
      const Tensor& tensor = manifest.tensors[place->tensor];
      const uint64_t copied = at - place->offset;
      const uint64_t length = std::min(tensor.bytes() - copied, end - at);
      if (length > 0) {
        spans.push_back(block.Span(&chunk.bytes[at - start], tensor.offset + copied, length));
      }
      at += length;
      if (copied + length == tensor.bytes()) ++place;
    }
    chunk.transfer = client.WriteAsync(spans);
    progress.Advance(end - start);
  }
  for (const Chunk& chunk : chunks) chunk.transfer.Wait();
}

}  // namespace

void Push(Client& client, const std::string& path, const std::string& name, const BankRef& bank,
          const PublishOptions& options) {
  CheckName(client, name, options.replace);
  const InputFile file(path);
  auto [manifest, layout] = Describe(file);
  const uint64_t bytes = Arrange(manifest, layout);
  Block block = client.AllocateForShare(bytes, bank);
  const std::string bank_name = client.Bank(static_cast<int>(block.bank_id())).name;
  Copy(file, manifest, layout, client, block);
  file.CheckUnchanged();
  client.Publish(name, std::move(block), manifest, options);
  fmt::print("Published {}: {} tensor{}, {} in bank {}.\n", Quote(name), manifest.tensors.size(),
             manifest.tensors.size() == 1 ? "" : "s", FormatSize(bytes), Quote(bank_name));
}

}  // namespace mtier::ctl
