#include "daemon/config/toml_file.h"

#include <fcntl.h>
#include <iconv.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cerrno>

#include "common/failure.h"
#include "common/fd.h"
#include "common/sizes.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxFileBytes = kMiB;
// The parser recurses on each part of a dotted key, so a line's length bounds its stack.
constexpr size_t kMaxLineBytes = 4 * kKiB;

std::string ReadBytes(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const auto fail = [&path](int error) { FailErrno(error, "read " + Printable(path)); };
  if (!file) fail(errno);
  std::string bytes(kMaxFileBytes + 1, '\0');
  size_t size = 0;
  while (size < bytes.size()) {
    const ssize_t count = read(file.get(), bytes.data() + size, bytes.size() - size);
    if (count < 0) fail(errno);
    if (count == 0) return bytes.substr(0, size);
    size += static_cast<size_t>(count);
  }
  Fail(Code::kInvalidArgument, "{}: larger than the limit of {}. Is it the right file?",
       Printable(path), FormatSize(kMaxFileBytes));
}

std::string ToUtf8(std::string bytes, const std::string& name) {
  if (!bytes.starts_with("\xFF\xFE") && !bytes.starts_with("\xFE\xFF")) return bytes;
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left != 0) {
    Fail(Code::kInvalidArgument, "{}: not readable as UTF-16. Save it as UTF-8", name);
  }
  text.resize(text.size() - out_left);
  return text;
}

// TOML has no use for a carriage return by itself, so one can only be the end of a line.
std::string MendLineEnds(std::string text) {
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\r' && text[at + 1] != '\n') text[at] = '\n';
  }
  return text;
}

// The likely remedy for a line that does not parse, or "".
std::string_view Hint(std::string_view line) {
  const auto has = [line](std::string_view part) { return line.find(part) != std::string::npos; };
  if (has("\u00A0") || has("\u202F")) return ". It has a no-break space: type a plain one";
  if (has("=") && !has("\"")) return ". Words and sizes need quotes, as in size = \"4GiB\"";
  return "";
}

std::vector<std::string_view> SplitLines(std::string_view text, const std::string& name) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(lines.back().size() + 1, text.size()));
    if (lines.back().size() > kMaxLineBytes) {
      Fail(Code::kInvalidArgument, "{}:{}: longer than the limit of {} for a line", name,
           lines.size(), FormatSize(kMaxLineBytes));
    }
  }
  return lines;
}

toml::table Parse(std::string_view text, const std::string& name) {
  const std::vector<std::string_view> lines = SplitLines(text, name);
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const size_t number = error.source().begin.line;
    const std::string_view line = number - 1 < lines.size() ? lines[number - 1] : "";
    Fail(Code::kInvalidArgument, "{}:{}: cannot read {}: {}{}", name, number, Quote(Trim(line)),
         Printable(error.description()), Hint(line));
  }
}

std::string Origin(const std::string& name, const toml::node& node) {
  return fmt::format("{}:{}", name, node.source().begin.line);
}

std::string Scalar(std::string_view key, const toml::node& node, const std::string& name) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return flag->get() ? "on" : "off";
  if (const auto* real = node.as_floating_point()) return fmt::format("{:f}", real->get());
  if (const auto* number = node.as_integer()) {
    // A mode is read in octal whether it was written 0o660 or 660.
    const bool octal = number->flags() == toml::value_flags::format_as_octal;
    return octal ? fmt::format("{:o}", number->get()) : std::to_string(number->get());
  }
  Fail(Code::kInvalidArgument,
       "{}: {} is a list, table or date. Values are text or numbers, and the only tables are "
       "[[bank]], [agent] and [metrics]",
       Origin(name, node), Quote(key));
}

std::string Value(std::string_view key, const toml::node& node, const std::string& name) {
  const toml::array* list = node.as_array();
  if (list == nullptr || CanonicalKey(key) != kListKey) return Scalar(key, node, name);
  std::string joined;
  for (const toml::node& item : *list) joined += Scalar(key, item, name) + ",";
  return joined;
}

// `remedy` is for a node that is no table.
Table ReadTable(const toml::node& node, const std::string& name, std::string_view remedy) {
  const toml::table* keys = node.as_table();
  if (keys == nullptr) {
    Fail(Code::kInvalidArgument, "{}: {} and then its keys", Origin(name, node), remedy);
  }
  Table table(Origin(name, node));
  for (const auto& [key, value] : *keys) {
    table.Add(key.str(), Value(key.str(), value, name), Origin(name, value));
  }
  return table;
}

}  // namespace

ConfigFile ReadConfigFile(const std::string& path) {
  const std::string name = Printable(path);
  const toml::table document = Parse(MendLineEnds(ToUtf8(ReadBytes(path), name)), name);
  ConfigFile file{.top = Table(name)};
  std::vector<const toml::node*> banks;
  for (const auto& [key, node] : document) {
    const std::string word = CanonicalKey(key.str());
    if (word == "agent" || word == "metrics") {
      std::optional<Table>& table = word == "agent" ? file.agent : file.metrics;
      if (table) {
        Fail(Code::kInvalidArgument, "{}: [{}] is given twice. Keep one", Origin(name, node), word);
      }
      table = ReadTable(node, name, fmt::format("{0} is one table. Write [{0}]", word));
    } else if (word != "bank") {
      // [[banks]] is better told that it is a misspelling, than that it is not a value.
      if (node.is_table() || node.is_array_of_tables()) {
        Table misspelt;
        misspelt.Add(key.str(), "", Origin(name, node));
        misspelt.AllowOnly(kTopKeys, "the top level");
      }
      file.top.Add(key.str(), Value(key.str(), node, name), Origin(name, node));
    } else if (const toml::array* list = node.as_array()) {
      for (const toml::node& bank : *list) banks.push_back(&bank);
    } else {
      banks.push_back(&node);
    }
  }
  // Banks are numbered in the file's order, also where [[bank]] and [[Bank]] are mixed.
  std::sort(banks.begin(), banks.end(), [](const toml::node* a, const toml::node* b) {
    return a->source().begin < b->source().begin;
  });
  for (const toml::node* bank : banks) {
    file.banks.push_back(ReadTable(*bank, name, "a bank is a table. Write [[bank]]"));
  }
  return file;
}

}  // namespace mtier::daemon
