// Sizes, addresses, SPECs and the configuration file. The first byte chooses.
#include "common/protocol.h"
#include "common/sizes.h"
#include "common/wire/tcp.h"
#include "daemon/config/config.h"
#include "tests/fuzz/target.h"

namespace mtier::fuzz {
namespace {

void Load(const daemon::Flags& flags) {
  const daemon::Config config = daemon::LoadConfig(flags);
  Require(!config.banks.empty() && config.banks.size() <= daemon::kMaxBanks, "there are banks");
  for (uint32_t id = 0; id < config.banks.size(); ++id) {
    Require(daemon::LookUpBank(config.banks, config.banks[id].name) == id, "a name finds its bank");
    std::optional<uint32_t> next = id;
    for (size_t hops = 0; next; next = config.banks.at(*next).overflow) {
      Require(++hops <= config.banks.size(), "overflows end");
    }
    if (const auto size = config.banks[id].settings.Find("size")) size->Size(kGiB);
  }
}

}  // namespace

void Parse(std::string_view input) {
  const unsigned choice = TakeByte(input) % 4;
  if (choice == 0) {
    Require(ParseSize(input, kMaxBytes) <= kMaxBytes, "a size is within the limit");
  } else if (choice == 1) {
    const std::string text = wire::HostPort::Parse(input, 1).Text();
    Require(wire::HostPort::Parse(text, 2).Text() == text, "an address reads as it is written");
  } else if (choice == 2) {
    daemon::Flags flags = {.config = "/dev/null", .banks = {""}};
    for (const char letter : input) {
      if (letter == ';') {
        flags.banks.emplace_back();
      } else {
        flags.banks.back().push_back(letter);
      }
    }
    Load(flags);
  } else {
    const File file(input);
    Load({.config = file.path()});
  }
}

}  // namespace mtier::fuzz
