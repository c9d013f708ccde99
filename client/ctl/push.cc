// mtierctl push: publishes a .safetensors file as its tensors, and any other as a tensor of bytes.
#include <algorithm>
#include <array>

#include "client/ctl/formatting.h"
#include "client/ctl/progress.h"
#include "client/ctl/safetensors.h"
#include "client/ctl/verbs.h"
#include "common/failure.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::ctl {
namespace {

// In memory, a small chunk stays in the CPU's cache between its two copies. In a disk or dpu bank,
// a large one keeps all the workers busy, and a tensor has its own pages so that damage stays in
// it.
bool IsStaged(const BankInfo& bank) { return bank.kind == "disk" || bank.kind == "dpu"; }
uint64_t ChunkBytes(const BankInfo& bank) { return IsStaged(bank) ? 16 * kMiB : kMiB; }
uint64_t TensorAlignment(const BankInfo& bank) { return IsStaged(bank) ? MTIER_PAGE_BYTES : 256; }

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

std::pair<Manifest, Layout> ReadLayout(const InputFile& file) {
  if (IsSafetensorsName(file.path())) return ReadSafetensors(file);
  return {{.tensors = {{kPlainName, kPlainDtype, 1, {file.size()}}}},
          {.order = {0}, .file_bytes = file.size()}};
}

// Gives each tensor its offset, and returns the block's size.
uint64_t AssignOffsets(Manifest& manifest, const Layout& layout, uint64_t alignment) {
  uint64_t end = 0;
  for (const size_t i : layout.order) {
    Tensor& tensor = manifest.tensors[i];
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
void CopyFile(const InputFile& file, const Manifest& manifest, const Layout& layout,
              const Client& client, const Block& block, uint64_t chunk_bytes) {
  Progress progress(layout.file_bytes - layout.data_start);
  std::array<Chunk, 2> chunks;
  auto next = layout.order.begin();
  uint64_t copied = 0;  // of that tensor
  size_t turn = 0;
  for (uint64_t start = layout.data_start; start < layout.file_bytes; start += chunk_bytes) {
    const uint64_t end = std::min(start + chunk_bytes, layout.file_bytes);
    Chunk& chunk = chunks.at(turn++ % chunks.size());
    chunk.transfer.Wait();
    chunk.bytes.resize(end - start);
    file.Read(start, chunk.bytes.data(), end - start);
    std::vector<mtier_span> spans;
    for (uint64_t at = start; at < end;) {
      const Tensor& tensor = manifest.tensors[*next];
      const uint64_t length = std::min(tensor.bytes() - copied, end - at);
      if (length > 0) {
        spans.push_back(block.Span(&chunk.bytes[at - start], tensor.offset + copied, length));
      }
      at += length;
      copied += length;
      if (copied < tensor.bytes()) continue;
      copied = 0;
      ++next;
    }
    chunk.transfer = client.WriteAsync(spans);
    progress.Advance(end - start);
  }
  for (const Chunk& chunk : chunks) chunk.transfer.Wait();
}

}  // namespace

void Push(Client& client, const Arguments& args) {
  CheckName(client, args.share, args.publish.replace);
  const InputFile file(args.file);
  auto [manifest, layout] = ReadLayout(file);
  const BankRef asked =
      args.bank.empty() && args.publish.replace ? client.FindShareBank(args.share) : args.Bank();
  BankInfo bank = client.Bank(asked);
  Block block;
  // If the block overflows to a bank that needs a larger alignment, it is laid out again.
  for (uint64_t alignment = 0; alignment < TensorAlignment(bank);) {
    alignment = TensorAlignment(bank);
    block.Free();
    block = client.AllocateForShare(AssignOffsets(manifest, layout, alignment), asked);
    bank = client.Bank(static_cast<int>(block.bank_id()));
  }
  const uint64_t bytes = block.size();
  CopyFile(file, manifest, layout, client, block, ChunkBytes(bank));
  file.CheckUnchanged();
  client.Publish(args.share, std::move(block), manifest, args.publish);
  fmt::print("Published {}: {}, {} in bank {}.\n", Quote(args.share),
             Count(manifest.tensors.size(), "tensor"), FormatSize(bytes), Quote(bank.name));
}

}  // namespace mtier::ctl
