#pragma once

#include <string>
#include <vector>

namespace mtier::ctl {

/// Columns of text, aligned for a terminal. Cells are made printable as they are added.
class Table {
 public:
  enum class Align { kLeft, kRight };
  struct Column {
    std::string title;
    Align align = Align::kLeft;
  };

  explicit Table(std::vector<Column> columns);

  void Add(std::vector<std::string> cells);
  void Print() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace mtier::ctl
