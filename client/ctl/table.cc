#include "client/ctl/table.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "common/text.h"

namespace mtier::ctl {
namespace {

constexpr size_t kGap = 2;

size_t LineWidth(const std::vector<size_t>& widths) {
  size_t total = 0;
  for (const size_t width : widths) total += width + (width > 0 && total > 0 ? kGap : 0);
  return total;
}

// The index with the highest score, unless all are 0.
std::optional<size_t> Highest(size_t count, const auto& score) {
  std::optional<size_t> best;
  for (size_t i = 0; i < count; ++i) {
    if (score(i) > (best ? score(*best) : 0)) best = i;
  }
  return best;
}

}  // namespace

Table::Table(std::vector<Column> columns) : columns_(std::move(columns)), rows_(1) {
  for (const Column& column : columns_) rows_.front().emplace_back(column.title, Style::kBold);
}

void Table::Add(std::vector<Cell> cells) {
  for (Cell& cell : cells) cell.text = Printable(cell.text);
  rows_.push_back(std::move(cells));
}

std::vector<size_t> Table::Widths(size_t room) const {
  std::vector<size_t> wanted;
  wanted.reserve(columns_.size());
  for (const Column& column : columns_) wanted.push_back(column.min_width);
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) wanted[i] = std::max(wanted[i], Width(row[i].text));
  }
  while (true) {
    std::vector<size_t> widths = wanted;
    const auto slack = [&](size_t i) { return widths[i] > columns_[i].cut_to ? widths[i] : 0; };
    while (LineWidth(widths) > room) {
      const std::optional<size_t> widest = Highest(widths.size(), slack);
      if (!widest) break;
      --widths[*widest];
    }
    const std::optional<size_t> dropped = Highest(
        widths.size(), [&](size_t i) { return wanted[i] > 0 ? columns_[i].drop_order : 0; });
    if (LineWidth(widths) <= room || !dropped) return widths;
    wanted[*dropped] = 0;
  }
}

std::string Table::Line(const std::vector<Cell>& row, const std::vector<size_t>& widths,
                        size_t room) const {
  std::string line;
  size_t written = 0;
  size_t start = 0;
  for (size_t i = 0; i < row.size() && start < room; ++i) {
    if (widths[i] == 0) continue;
    const size_t width = std::min(widths[i], room - start);
    const std::string text = Cut(row[i].text, width);
    const size_t at = start + (columns_[i].align == kRight ? width - Width(text) : 0);
    if (!text.empty()) {
      line.append(at - written, ' ').append(Paint(row[i].style, text));
      written = at + Width(text);
    }
    start += width + kGap;
  }
  return line;
}

std::vector<std::string> Table::Lines(TerminalSize size) const {
  const std::vector<size_t> widths = Widths(size.columns);
  std::vector<std::string> lines(std::min(rows_.size(), size.rows));
  for (size_t i = 0; i < lines.size(); ++i) lines[i] = Line(rows_[i], widths, size.columns);
  if (rows_.size() > size.rows && size.rows > 1) {
    lines.back() = Cut(fmt::format("... and {} more", rows_.size() - size.rows + 1), size.columns);
  }
  return lines;
}

void Table::Print() const {
  const std::vector<size_t> widths = Widths(SizeOfTerminal(STDOUT_FILENO).columns);
  for (const auto& row : rows_) fmt::print("{}\n", Line(row, widths, kUnlimited));
}

}  // namespace mtier::ctl
