#include "client/ctl/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/text.h"

namespace mtier::ctl {
namespace {

// In a terminal's cells. fmt knows that from how much it would pad.
size_t Width(const std::string& text) {
  const size_t roomy = 2 * text.size() + 1;
  return roomy - (fmt::formatted_size("{:{}}", text, roomy) - text.size());
}

}  // namespace

Table::Table(std::vector<Column> columns) : columns_(std::move(columns)), rows_(1) {
  for (const Column& column : columns_) rows_.front().push_back(column.title);
}

void Table::Add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = Printable(cell);
  rows_.push_back(std::move(cells));
}

void Table::Print() const {
  std::vector<size_t> widths(columns_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - Width(row[i]), ' ');
      line += columns_[i].align == Align::kLeft ? row[i] + padding : padding + row[i];
      line += "  ";
    }
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

}  // namespace mtier::ctl
