// The JSON of a safetensors header: its grammar, and none of its meaning.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace mtier::ctl {

inline constexpr std::string_view kMetadataKey = "__metadata__";

struct Header {
  struct Entry {
    std::string name, dtype;
    std::vector<uint64_t> shape;
    uint64_t begin = 0, end = 0;  // counted from the header's end
  };
  std::vector<Entry> entries;
  std::map<std::string, std::string> metadata;
};

/// Takes memory in proportion to `text`. Throws a Failure whose message is only the reason.
Header ParseHeader(std::string text);

std::string FormatHeader(const Header& header);

}  // namespace mtier::ctl
