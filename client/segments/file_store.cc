#include <fmt/core.h>

#include "client/segments/store.h"
#include "common/file_io.h"

namespace mtier::client {
namespace {

class FileStore final : public Store {
 public:
  FileStore(PrivateFd file, uint32_t bank_id)
      : file_(std::move(file)),
        io_(file_.get()),
        traits_{.place = fmt::format("the drive of bank {}", bank_id)} {}

  const Traits& traits() const override { return traits_; }

  void ReadAt(std::span<const PageRange> ranges, std::span<std::byte> to,
              std::optional<uint64_t>) override {
    for (const PageRange& range : ranges) {
      io_.ReadAt(range.offset, to.first(range.length));
      to = to.subspan(range.length);
    }
  }

  void WriteAt(std::span<const PageRange> ranges, std::span<const std::byte> from,
               std::span<Checksum>, bool) override {
    for (const PageRange& range : ranges) {
      io_.WriteAt(range.offset, from.first(range.length));
      from = from.subspan(range.length);
    }
  }

 private:
  const PrivateFd file_;
  const FileIo io_;
  const Traits traits_;
};

}  // namespace

std::unique_ptr<Store> NewFileStore(PrivateFd file, uint32_t bank_id) {
  return std::make_unique<FileStore>(std::move(file), bank_id);
}

}  // namespace mtier::client
