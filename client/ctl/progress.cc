#include "client/ctl/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "client/ctl/terminal.h"
#include "common/sizes.h"

namespace mtier::ctl {
namespace {

constexpr auto kDrawEvery = std::chrono::milliseconds(100);
constexpr size_t kMinBarCells = 10;
constexpr size_t kMaxBarCells = 50;

}  // namespace

Progress::Progress(uint64_t total_bytes)
    : shown_(total_bytes > 0 && TakesEscapes(STDERR_FILENO)), total_(total_bytes) {}

Progress::~Progress() {
  if (shown_ && done_ > 0) std::fputs("\r\x1b[K", stderr);
}

void Progress::Advance(uint64_t bytes) {
  done_ += bytes;
  if (!shown_ || (Clock::now() < next_draw_ && done_ < total_)) return;
  // Some terminals wrap as soon as the last column is written.
  std::fputs(fmt::format("\r{}\x1b[K", Line(SizeOfTerminal(STDERR_FILENO).columns - 1)).c_str(),
             stderr);
  next_draw_ = Clock::now() + kDrawEvery;
}

// The figures have fixed widths, so that the bar keeps still. In a narrow terminal, fewer show.
std::string Progress::Line(size_t width) const {
  const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
  const auto rate = static_cast<uint64_t>(static_cast<double>(done_) / std::max(seconds, 1e-6));
  const std::string percent = fmt::format("{:3}%", done_ * 100 / total_);
  const std::string sizes =
      fmt::format("{} {:>10} of {}", percent, FormatSize(done_), FormatSize(total_));
  const std::string all = fmt::format("{} {:>10}/s", sizes, FormatSize(rate));
  for (const std::string& figures : {all, sizes, percent}) {
    const size_t fixed = figures.size() + std::string_view("[] ").size();
    if (width < fixed + kMinBarCells) continue;
    const size_t cells = std::min(width - fixed, kMaxBarCells);
    return fmt::format("[{:.<{}}] {}", std::string(done_ * cells / total_, '#'), cells, figures);
  }
  return width < percent.size() ? "" : percent;
}

}  // namespace mtier::ctl
