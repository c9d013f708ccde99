#include "client/kernels/cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <optional>
#include <vector>

#include "common/checksums.h"
#include "common/failure.h"
#include "common/fd.h"
#include "common/places.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::kernels {
namespace {

namespace fs = std::filesystem;

// Part of each key, so another layout is simply another file.
constexpr int kFormat = 1;
constexpr uint64_t kMaxFileBytes = 64 * kMiB;
constexpr uint64_t kMaxCacheBytes = 256 * kMiB;
constexpr std::string_view kPrefix = "kernel-";

// A file is this, and then Image::bytes.
struct Header {
  uint64_t checksum;
  uint64_t signature;
};

uint64_t ChecksumOf(const Image& image) { return Hash(image.bytes) ^ image.signature; }

fs::path Directory() {
  if (std::string given = Environment("MTIER_KERNEL_CACHE"); !given.empty()) return given;
  const fs::path cache = UserCacheDirectory();
  return cache.empty() ? cache : cache / "kernels";
}

// It is code that will run with this user's data, so only this user may have written it.
std::optional<Image> Read(const fs::path& path, std::string_view key) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  Header header{};
  if (!file || fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 ||
      std::cmp_greater(status.st_size, kMaxFileBytes) ||
      std::cmp_less(status.st_size, sizeof header) ||
      read(file.get(), &header, sizeof header) != sizeof header) {
    return std::nullopt;
  }
  Image image = {std::string(status.st_size - sizeof header, '\0'), header.signature};
  if (read(file.get(), image.bytes.data(), image.bytes.size()) != std::ssize(image.bytes) ||
      !image.bytes.ends_with(key) || ChecksumOf(image) != header.checksum) {
    return std::nullopt;
  }
  futimens(file.get(), nullptr);  // so that it is pruned last
  return image;
}

// Removes the least recently used.
void Prune(const fs::path& directory) {
  std::vector<std::tuple<fs::file_time_type, uint64_t, fs::path>> files;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); !error && entry != end(entry);
       entry.increment(error)) {
    std::error_code gone;
    const uint64_t size = entry->file_size(gone);
    if (gone || !entry->path().filename().native().starts_with(kPrefix)) continue;
    files.emplace_back(entry->last_write_time(gone), size, entry->path());
  }
  std::ranges::sort(files, std::greater());
  for (uint64_t total = 0; const auto& [time, size, path] : files) {
    if ((total += size) > kMaxCacheBytes) fs::remove(path, error);
  }
}

// Writes under a temporary name first, since the ranks of a job all do this at once.
void Write(const fs::path& path, const Image& image) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  std::string temporary = path.native() + ".XXXXXX";
  const Fd file(mkostemp(temporary.data(), O_CLOEXEC));
  if (!file) return;
  const Header header = {ChecksumOf(image), image.signature};
  if (write(file.get(), &header, sizeof header) != sizeof header ||
      write(file.get(), image.bytes.data(), image.bytes.size()) != std::ssize(image.bytes) ||
      rename(temporary.c_str(), path.c_str()) != 0) {
    unlink(temporary.c_str());
  }
  Prune(path.parent_path());
}

}  // namespace

Image Build(const Program& program, int architecture) {
  const std::string key = fmt::format("// mtier kernel {}, by {}\n{}{}", kFormat,
                                      CompilerSettings(architecture), program.text, '\0');
  const fs::path directory = program.cacheable ? Directory() : fs::path();
  const fs::path path = directory / fmt::format("{}{:016x}", kPrefix, Hash(key));
  if (!directory.empty()) {
    if (std::optional<Image> cached = Read(path, key)) return std::move(*cached);
  }
  Image image = Compile(program, architecture);
  image = {image.bytes + key, image.signature};
  if (!directory.empty()) Write(path, image);
  return image;
}

}  // namespace mtier::kernels
