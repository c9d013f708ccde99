#include "daemon/config/toml_file.h"

#include <fcntl.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cerrno>

#include "common/sizes.h"
#include "common/text.h"

namespace mtier::daemon {
namespace {

constexpr size_t kMaxFileBytes = kMiB;
// The parser recurses on each part of a dotted key, so a line's length bounds its stack.
constexpr size_t kMaxLineBytes = 4 * kKiB;

// The likely remedy for a line that does not parse, or "".
std::string_view Hint(std::string_view line) {
  const auto has = [line](std::string_view part) { return line.find(part) != std::string::npos; };
  if (has("\u00A0") || has("\u202F")) return ". It has a no-break space: type a plain one";
  if (has("=") && !has("\"")) return ". Words and sizes need quotes, as in size = \"4GiB\"";
  return "";
}

toml::table ParseFile(const std::string& path, const std::string& name) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const std::optional<std::string> text = file ? ReadUpTo(file, kMaxFileBytes) : std::nullopt;
  if (const int error = errno; !text) FailErrno(error, "read " + name);
  if (text->size() > kMaxFileBytes) {
    Fail(Code::kInvalidArgument, "{}: larger than the limit of {}. Is it the right file?", name,
         FormatSize(kMaxFileBytes));
  }
  if (text->find('\0') != std::string::npos) {
    Fail(Code::kInvalidArgument, "{}: it is UTF-16, or is not text. Save it as UTF-8", name);
  }
  const std::vector<std::string> lines = Split(*text, "\n");
  for (size_t line = 0; line < lines.size(); ++line) {
    if (Trim(lines[line]).find('\r') != std::string::npos) {
      Fail(Code::kInvalidArgument,
           "{}:{}: it ends in a carriage return alone. Save the file with LF or CRLF", name,
           line + 1);
    }
    if (lines[line].size() <= kMaxLineBytes) continue;
    Fail(Code::kInvalidArgument, "{}:{}: longer than the limit of {} for a line", name, line + 1,
         FormatSize(kMaxLineBytes));
  }
  try {
    return toml::parse(*text);
  } catch (const toml::parse_error& error) {
    const size_t number = error.source().begin.line;
    const std::string_view line = number - 1 < lines.size() ? Trim(lines[number - 1]) : "";
    Fail(Code::kInvalidArgument, "{}:{}: cannot read {}: {}{}", name, number, Quote(line),
         Printable(error.description()), Hint(line));
  }
}

std::string Origin(const std::string& name, const toml::node& node) {
  return fmt::format("{}:{}", name, node.source().begin.line);
}

Setting::Value ValueOf(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* integer = node.as_integer()) return integer->get();
  if (const auto* real = node.as_floating_point()) return real->get();
  if (const auto* boolean = node.as_boolean()) return boolean->get();
  if (!node.is_array()) return {};
  Setting::List list;
  for (const toml::node& item : *node.as_array()) {
    if (!item.is_string() && !item.is_integer()) return {};
    list.push_back(item.value_or(std::to_string(item.value_or(int64_t{0}))));
  }
  return list;
}

Setting SettingOf(std::string_view key, const toml::node& node, const std::string& name) {
  return {std::string(key), ValueOf(node), Origin(name, node),
          node.is_integer() && node.as_integer()->flags() == toml::value_flags::format_as_octal};
}

// `remedy` is for a node that is no table.
Table TableOf(const toml::node& node, const std::string& name, std::string_view remedy) {
  if (!node.is_table()) {
    Fail(Code::kInvalidArgument, "{}: {} and then its keys", Origin(name, node), remedy);
  }
  Table table(Origin(name, node));
  for (const auto& [key, value] : *node.as_table()) table.Add(SettingOf(key, value, name));
  return table;
}

}  // namespace

ConfigFile ReadConfigFile(const std::string& path) {
  const std::string name = Printable(path);
  const toml::table document = ParseFile(path, name);
  ConfigFile file{.top = Table(name)};
  std::vector<const toml::node*> banks;
  for (const auto& [key, node] : document) {
    const std::string word = CanonicalKey(key);
    if (word == "agent" || word == "metrics") {
      (word == "agent" ? file.agent : file.metrics) =
          TableOf(node, name, fmt::format("{0} is one table. Write [{0}]", word));
    }
    if (word != "bank") {
      file.top.Add(SettingOf(key, node, name));
    } else if (const toml::array* list = node.as_array()) {
      for (const toml::node& bank : *list) banks.push_back(&bank);
    } else {
      banks.push_back(&node);
    }
  }
  // Banks are numbered in the file's order, also where [[bank]] and [[Bank]] are mixed.
  std::ranges::stable_sort(banks, {},
                           [](const toml::node* bank) { return bank->source().begin.line; });
  for (const toml::node* bank : banks) {
    file.banks.push_back(TableOf(*bank, name, "a bank is a table. Write [[bank]]"));
  }
  return file;
}

}  // namespace mtier::daemon
