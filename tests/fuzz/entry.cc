// libFuzzer's entry. Without libFuzzer, a main that runs it on each file of a directory.
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "common/failure.h"
#include "common/text.h"
#include "tests/fuzz/target.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    mtier::fuzz::Parse({reinterpret_cast<const char*>(data), size});
  } catch (const mtier::Failure& failure) {
    const std::string_view message = failure.what();
    mtier::fuzz::Require(!message.empty() && message == mtier::ValidUtf8(message) &&
                             message.find_first_of("\x1b\r\a\b") == std::string_view::npos,
                         "a refusal is plain text");
  }
  return 0;
}

#ifndef MTIER_LIBFUZZER
int main(int argc, char** argv) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(argc == 2 ? argv[1] : "")) {
    std::fprintf(stderr, "%s\n", entry.path().c_str());
    std::ifstream file(entry.path(), std::ios::binary);
    const std::string input(std::istreambuf_iterator<char>(file), {});
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
    ++count;
  }
  return count > 0 ? 0 : 1;
}
#endif
