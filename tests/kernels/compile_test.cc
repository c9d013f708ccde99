// What NVRTC makes of every built-in kernel, and of every example's.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <sstream>

#include "client/base/dtypes.h"
#include "client/kernels/nvrtc.h"

namespace mtier::kernels {
namespace {

std::map<std::string, Program> ProgramsThatMoveData() {
  std::map<std::string, Program> programs;
  for (const int unit : {1, 2, 4, 8, 16})
    programs["copy" + std::to_string(unit)] = CopyProgram(unit);
  for (uint32_t own = 0; own <= MTIER_SCALED_FP8; ++own) {
    for (uint32_t stored = 0; stored <= MTIER_SCALED_FP8; ++stored) {
      if (!client::Narrows(own, stored)) continue;
      for (const auto& [to, from] : {std::pair(own, stored), std::pair(stored, own)}) {
        programs[std::string(client::DtypeName(from)) + " to " +
                 std::string(client::DtypeName(to))] =
            CastProgram(static_cast<mtier_dtype>(to), static_cast<mtier_dtype>(from));
      }
    }
  }
  for (const auto& file :
       std::filesystem::directory_iterator(MTIER_SOURCE_DIR "/examples/kernels")) {
    std::ostringstream text;
    text << std::ifstream(file.path()).rdbuf();
    programs[file.path().filename()] = ElementwiseProgram(text.str());
  }
  return programs;
}

size_t Count(std::string_view text, std::string_view part) {
  size_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string_view::npos; ++at) ++count;
  return count;
}

void ExpectAllInRegisters(const Image& compiled) {
  const size_t kernels = Count(compiled.log, "Function properties");
  EXPECT_GT(kernels, 0U) << compiled.log;
  EXPECT_EQ(Count(compiled.log, " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"),
            kernels)
      << compiled.log;
  EXPECT_EQ(Count(compiled.log, "warning"), 0U) << compiled.log;
  EXPECT_TRUE(compiled.bytes.starts_with("\177ELF"));
}

TEST(Compile, EveryKernelMoves16BytesAtATimeAndSpillsNothing) {
  const std::map<std::string, Program> programs = ProgramsThatMoveData();
  EXPECT_GT(programs.size(), 45U);
  std::vector<std::future<void>> architectures;
  for (const int architecture : {80, 90, 100}) {
    architectures.push_back(std::async(std::launch::async, [&programs, architecture] {
      for (const auto& [name, program] : programs) {
        SCOPED_TRACE(name + " for sm_" + std::to_string(architecture));
        const Image compiled = Compile(program, architecture);
        ExpectAllInRegisters(compiled);
        EXPECT_GT(Count(compiled.ptx, "ld.global.v4.u32"), 0U);
        EXPECT_GT(Count(compiled.ptx, "st.global.v4.u32"), 0U);
      }
    }));
  }
  for (auto& architecture : architectures) architecture.get();
}

TEST(Compile, TheProbeKeepsItsChainOfAtomics) {
  for (const int architecture : {80, 90, 100}) {
    const Image compiled = Compile(ProbeProgram(), architecture);
    ExpectAllInRegisters(compiled);
    EXPECT_EQ(Count(compiled.ptx, "atom.global.add"), 25U);
  }
}

TEST(Compile, AGpuNewerThanNvrtcGetsPtx) {
  const Image compiled = Compile(CopyProgram(16), 990);
  EXPECT_EQ(compiled.bytes, compiled.ptx);
  EXPECT_GT(Count(compiled.bytes, ".entry mtier_kernel"), 0U);
}

}  // namespace
}  // namespace mtier::kernels
