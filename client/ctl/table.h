#pragma once

#include <string>
#include <vector>

#include "client/ctl/terminal.h"

namespace mtier::ctl {

enum Align { kLeft, kRight };

/// Columns of text, aligned for a terminal. Cells are made printable as they are added.
class Table {
 public:
  struct Column {
    std::string title;
    Align align = kLeft;
    /// Where room is short, it may be cut down to this width.
    size_t cut_to = kUnlimited;
    /// If that is not enough, columns are left out, the highest number first. One with 0 stays.
    int drop_order = 0;
    /// So that changing figures do not move their neighbours.
    size_t min_width = 0;
  };
  struct Cell {
    Cell(std::string words, Style look = Style::kPlain) : text(std::move(words)), style(look) {}
    Cell(const char* words) : text(words) {}

    std::string text;
    Style style = Style::kPlain;
  };

  explicit Table(std::vector<Column> columns);

  void Add(std::vector<Cell> cells);
  /// With that of the titles.
  size_t rows() const { return rows_.size(); }
  /// The titles, then a line for each row. Where rows do not fit, the last line says how many.
  std::vector<std::string> Lines(TerminalSize size) const;
  /// On a terminal, cuts or leaves out only the columns that allow it, and else lets lines wrap.
  void Print() const;

 private:
  /// 0 for a column that is left out.
  std::vector<size_t> Widths(size_t room) const;
  std::string Line(const std::vector<Cell>& row, const std::vector<size_t>& widths,
                   size_t room) const;

  std::vector<Column> columns_;
  std::vector<std::vector<Cell>> rows_;
};

}  // namespace mtier::ctl
