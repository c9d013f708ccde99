// What the tests of common/ and daemon/ share.
#pragma once

#include <gtest/gtest.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <string>
#include <string_view>

#include "common/failure.h"

namespace mtier::test {

/// Whether `action` throws a Failure with `code`, whose message has each of `parts`.
template <typename Action>
testing::AssertionResult Fails(const Action& action, Code code,
                               std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const Failure& failure) {
    bool right = failure.code() == code;
    for (const std::string_view part : parts) {
      right = right && std::string_view(failure.what()).find(part) != std::string_view::npos;
    }
    return testing::AssertionResult(right)
           << "code " << static_cast<int>(failure.code()) << ": " << failure.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

class TempDirectory {
 public:
  TempDirectory() {
    std::string name = testing::TempDir() + "mtier-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) FailErrno(errno, "make a directory");
    path_ = name;
  }
  TempDirectory(const TempDirectory&) = delete;
  TempDirectory& operator=(const TempDirectory&) = delete;
  ~TempDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  /// Makes the directories on the way, and returns the file's path.
  std::string Write(const std::string& name, std::string_view bytes) const {
    const std::filesystem::path file = path_ / name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file, std::ios::binary) << bytes;
    return file;
  }

 private:
  std::filesystem::path path_;
};

inline auto OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

}  // namespace mtier::test
