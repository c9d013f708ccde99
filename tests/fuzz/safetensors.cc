// A file for `mtierctl push`. With an even first byte, the rest is its header, and that byte the
// length of its data.
#include "client/ctl/safetensors.h"

#include "common/failure.h"
#include "tests/fuzz/target.h"

namespace mtier::fuzz {
namespace {

std::pair<Manifest, ctl::Layout> Read(const std::string& bytes) {
  const File file(bytes);
  return ctl::ReadSafetensors(ctl::InputFile(file.path()));
}

}  // namespace

void Parse(std::string_view input) {
  const unsigned first = TakeByte(input);
  std::string bytes(input);
  if (const uint64_t length = input.size(); first % 2 == 0) {
    bytes.insert(0, reinterpret_cast<const char*>(&length), sizeof length).append(first, '\0');
  }
  const auto [manifest, layout] = Read(bytes);
  uint64_t next = layout.data_start;
  for (const size_t i : layout.order) next += manifest.tensors.at(i).bytes();
  Require(layout.order.size() == manifest.tensors.size(), "each tensor has a place");
  Require(next == bytes.size(), "the tensors fill the file");
  try {
    auto [written, plan] = ctl::PlanSafetensors(manifest, "share");
    written.resize(plan.file_bytes);
    const Manifest again = Read(written).first;
    Require(again.metadata == manifest.metadata && again.tensors.size() == manifest.tensors.size(),
            "what is pulled is what was pushed");
  } catch (const Failure& failure) {
    Require(false, failure.what());
  }
}

}  // namespace mtier::fuzz
