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

struct Grain {
  uint64_t alignment;
  uint64_t chunk_bytes;
};
// A chunk stays in the cache between its two copies.
constexpr Grain kInMemory = {256, kMiB};
// Damage is to one tensor alone, and a chunk keeps all the workers busy.
constexpr Grain kStaged = {MTIER_PAGE_BYTES, 16 * kMiB};

const Grain& GrainOf(const BankInfo& bank) {
  return bank.kind == "disk" || bank.kind == "dpu" ? kStaged : kInMemory;
}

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
uint64_t Arrange(Manifest& manifest, const Layout& layout, uint64_t alignment) {
  uint64_t end = 0;
  for (const Layout::Place& place : layout.places) {
    Tensor& tensor = manifest.tensors[place.tensor];
    if (tensor.bytes() == 0) continue;
    tensor.offset = RoundUp(end, alignment);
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

  std::vector<std::byte> bytes;
  Transfer transfer;
};

// Reads one chunk of the file while the one before is scattered among its tensors.
void Copy(const InputFile& file, const Manifest& manifest, const Layout& layout,
          const Client& client, const Block& block, uint64_t chunk_bytes) {
  Progress progress(layout.file_bytes - layout.data_start);
  std::array<Chunk, 2> chunks;
  auto place = layout.places.begin();
  size_t turn = 0;
  for (uint64_t start = layout.data_start; start < layout.file_bytes; start += chunk_bytes) {
    const uint64_t end = std::min(start + chunk_bytes, layout.file_bytes);
    Chunk& chunk = chunks.at(turn++ % chunks.size());
    chunk.transfer.Wait();
    chunk.bytes.resize(end - start);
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
  Block block;
  const BankRef asked =
      bank.c_str() == nullptr && options.replace ? client.FindShareBank(name) : bank;
  BankInfo home = client.Bank(asked);
  // If it overflows to a bank of a coarser grain, it is laid out anew.
  for (uint64_t alignment = 0; alignment < GrainOf(home).alignment;) {
    alignment = GrainOf(home).alignment;
    block.Free();
    block = client.AllocateForShare(Arrange(manifest, layout, alignment), asked);
    home = client.Bank(static_cast<int>(block.bank_id()));
  }
  const uint64_t bytes = block.size();
  Copy(file, manifest, layout, client, block, GrainOf(home).chunk_bytes);
  file.CheckUnchanged();
  client.Publish(name, std::move(block), manifest, options);
  fmt::print("Published {}: {} tensor{}, {} in bank {}.\n", Quote(name), manifest.tensors.size(),
             manifest.tensors.size() == 1 ? "" : "s", FormatSize(bytes), Quote(home.name));
}

}  // namespace mtier::ctl
