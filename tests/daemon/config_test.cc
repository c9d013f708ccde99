#include "daemon/config/config.h"

#include <algorithm>

#include "common/sizes.h"
#include "tests/common/support.h"

namespace mtier::daemon {
namespace {

using Parts = std::initializer_list<std::string_view>;

class ConfigReader : public testing::Test {
 protected:
  Config Load(std::string_view text, Flags flags = {}) {
    flags.config = directory_.Write("m.toml", text);
    return LoadConfig(flags);
  }
  testing::AssertionResult Refuses(std::string_view text, Parts parts, const Flags& flags = {}) {
    return test::Fails([&] { Load(text, flags); }, Code::kInvalidArgument, parts);
  }
  testing::AssertionResult RefusesSpecs(std::vector<std::string> specs, Parts parts) {
    return Refuses("", parts, {.banks = std::move(specs)});
  }

  test::TempDirectory directory_;
};

uint64_t SizeOf(const BankConfig& bank) { return bank.settings.Get("size", "").Size(8 * kGiB); }

constexpr std::string_view kTwoBanks = R"(socket = "/run/x.sock"
socket_mode = "0600"
[[bank]]
name = "spare"
kind = "gpu"
size = "25%"
overflow = "ram"
[[bank]]
name = "ram"
kind = "host"
size = 1_048_576
)";

void ExpectTwoBanks(const Config& config) {
  EXPECT_EQ(config.socket, "/run/x.sock");
  EXPECT_EQ(config.socket_mode, 0600);
  ASSERT_EQ(config.banks.size(), 2);
  EXPECT_EQ(config.banks[0].kind, BankKind::kGpu);
  EXPECT_EQ(config.banks[0].overflow, 1);
  EXPECT_EQ(SizeOf(config.banks[0]), 2 * kGiB);
  EXPECT_EQ(config.banks[1].name, "ram");
  EXPECT_FALSE(config.banks[1].overflow);
  EXPECT_EQ(SizeOf(config.banks[1]), kMiB);
}

TEST_F(ConfigReader, BanksAreNumberedInTheFilesOrder) { ExpectTwoBanks(Load(kTwoBanks)); }

TEST_F(ConfigReader, AByteOrderMarkAndCrLfChangeNothing) {
  std::string text = "\xEF\xBB\xBF";
  for (const char c : kTwoBanks) text += c == '\n' ? "\r\n" : std::string(1, c);
  ExpectTwoBanks(Load(text));
}

TEST_F(ConfigReader, Utf16IsRefusedByName) {
  std::string little;
  std::string big;
  for (const char c : "# banks\n" + std::string(kTwoBanks)) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  for (const std::string& text : {"\xFF\xFE" + little, "\xFE\xFF" + big, little, big}) {
    EXPECT_TRUE(Refuses(text, {"m.toml", "UTF-16", "Save it as UTF-8"}));
  }
}

TEST_F(ConfigReader, CarriageReturnsAloneAreRefusedByName) {
  // The second is longer than one line may be.
  for (const size_t blank_lines : {0, 5000}) {
    std::string text = "# banks\n" + std::string(blank_lines, '\n') + std::string(kTwoBanks);
    std::ranges::replace(text, '\n', '\r');
    EXPECT_TRUE(Refuses(text, {"m.toml:1", "carriage return"})) << blank_lines;
  }
}

TEST_F(ConfigReader, ANumberMeansItsValueHoweverItIsWritten) {
  for (const std::string size : {"1048576", "0x100000", "0o4000000", "1.048576e6", "'1048576'"}) {
    EXPECT_EQ(SizeOf(Load("[[bank]]\nkind = 'host'\nsize = " + size).banks[0]), kMiB) << size;
  }
  EXPECT_EQ(Load("[[bank]]\nkind = 'gpu'\noverflow = 1\n[[bank]]\nkind = 'host'").banks[0].overflow,
            1);
}

TEST_F(ConfigReader, GroupsAreAListOrText) {
  for (const std::string groups : {"['root', 1200]", "'root, 1200'", "'0:1200'"}) {
    const Config config = Load("[[bank]]\nkind = 'host'\nallow_groups = " + groups);
    EXPECT_EQ(config.banks[0].AllowedGids(), (Gids{0, 1200})) << groups;
  }
}

TEST_F(ConfigReader, AValueOfTheWrongTypeIsRefused) {
  for (const std::string value : {"true", "['a']", "{a = 1}", "2027-01-02"}) {
    EXPECT_TRUE(Refuses("socket = " + value, {"m.toml:1: socket", "text in quotes"})) << value;
  }
  EXPECT_TRUE(Refuses("[[bank]]\nkind = true", {"m.toml:2: kind", "text in quotes"}));
  EXPECT_TRUE(Refuses("[[bank]]\nkind = 'host'\nallow_groups = [[0]]", {"m.toml:3"}));
}

TEST_F(ConfigReader, CaseAndDashesDoNotMatter) {
  ExpectTwoBanks(
      Load("Socket = '/run/x.sock'\nsocket-mode = 600\n"
           "[[bank]]\nKIND = 'GPU'\nSize = ' 2 gib '\noverflow = 'RAM'\n"
           "[[Bank]]\nname = 'ram'\nkind = 'Host'\nsize = '1m'\n"));
}

TEST_F(ConfigReader, FlagsReplaceTheFile) {
  ExpectTwoBanks(
      Load("socket = 'a'\nsocket_mode = 666\n[[bank]]\nkind = 'host'\n",
           {.socket = "/run/x.sock",
            .socket_mode = "600",
            .banks = {"kind=gpu,size=2G,overflow=1", " name = ram, kind=host, size=1M,"}}));
}

TEST_F(ConfigReader, WithNoBankHostMemoryOverflowsToDisk) {
  const Config config = Load("");
  ASSERT_EQ(config.banks.size(), 2);
  EXPECT_EQ(config.banks[0].overflow, 1);
  EXPECT_EQ(config.banks[1].name, "disk");
  EXPECT_EQ(config.banks[1].kind, BankKind::kDisk);
  EXPECT_EQ(config.banks[0].name, "host");
  EXPECT_EQ(config.banks[0].kind, BankKind::kHost);
  EXPECT_EQ(config.socket_mode, 0660);
}

TEST_F(ConfigReader, TheAgentsFlagReplacesItsWholeTable) {
  const std::string text = "[Agent]\nlisten = 'a'\nqueue-depth = 2\n";
  EXPECT_FALSE(Load("").agent);
  EXPECT_EQ(Load(text).agent.value_or(Table()).Get("queue_depth", "").Number(), 2);
  const Table replaced = Load(text, {.agent = "listen=b"}).agent.value_or(Table());
  EXPECT_EQ(replaced.Get("listen", "").Text(), "b");
  EXPECT_FALSE(replaced.Find("queue_depth"));
}

TEST_F(ConfigReader, TheAgentIsOneTableOfItsOwnKeys) {
  EXPECT_TRUE(Refuses("[agent]\nlisen = 'a'", {"m.toml:2", "mean \"listen\""}));
  EXPECT_TRUE(Refuses("[[agent]]\nlisten = 'a'", {"m.toml:1", "Write [agent]"}));
  EXPECT_TRUE(Refuses("[agent]\n[AGENT]", {"twice"}));
  EXPECT_TRUE(Refuses("", {"--agent", "listen="}, {.agent = "192.0.2.1"}));
  EXPECT_TRUE(RefusesSpecs({"kind=dpu,path=/a"}, {"a dpu bank", "remote_bank"}));
}

TEST_F(ConfigReader, ADirectoryServesOneBankHoweverItIsSpelled) {
  const std::string root = directory_.path();
  std::filesystem::create_directory_symlink(root, root + "/link");
  for (const char* other : {"/a", "/a/", "//a/.", "/link/a"}) {
    EXPECT_TRUE(RefusesSpecs(
        {"name=one,kind=disk,path=" + root + "/a", "name=two,kind=disk,path=" + root + other},
        {"bank \"one\" is already using"}))
        << other;
  }
}

TEST_F(ConfigReader, ADiskBankNeedsAPathInFull) {
  EXPECT_TRUE(Refuses("[[bank]]\nkind = 'disk'", {"m.toml:1", "path: is missing"}));
  EXPECT_TRUE(RefusesSpecs({"kind=disk,path=~/mtier"}, {"not expanded"}));
  EXPECT_TRUE(RefusesSpecs({"kind=disk,path=$SCRATCH"}, {"not expanded"}));
}

TEST_F(ConfigReader, AModeIsOctalHoweverItIsWritten) {
  for (const std::string mode : {"'0640'", "'640'", "'0o640'", "640", "0o640"}) {
    EXPECT_EQ(Load("socket_mode = " + mode).socket_mode, 0640) << mode;
  }
  for (const std::string mode : {"'rw'", "680", "1777", "''", "-1"}) {
    EXPECT_TRUE(Refuses("socket_mode = " + mode, {"m.toml:1", "0660"}));
  }
}

TEST_F(ConfigReader, AMistypedWordNamesItsLineAndTheNearest) {
  EXPECT_TRUE(Refuses("\nsoket = 'a'", {"m.toml:2", "soket", "Did you mean \"socket\""}));
  EXPECT_TRUE(Refuses("[[bank]]\nkind = 'host'\nsise = 1", {"m.toml:3", "mean \"size\""}));
  EXPECT_TRUE(Refuses("[[bank]]\nknid = 'host'", {"m.toml:2", "mean \"kind\""}));
  EXPECT_TRUE(Refuses("[[bank]]\nkind = 'hots'", {"m.toml:2", "mean \"host\""}));
  EXPECT_TRUE(Refuses("\n[[banks]]\nkind = 'host'", {"m.toml:2", "mean \"bank\""}));
  EXPECT_TRUE(RefusesSpecs({"kind=host,sise=1G"}, {"--bank", "mean \"size\""}));
}

TEST_F(ConfigReader, AKeyInTheWrongPlaceIsRefused) {
  EXPECT_TRUE(Refuses("[[bank]]\nkind = 'host'\ndevice = 0", {"m.toml:3", "a host bank"}));
  EXPECT_TRUE(Refuses("[[bank]]\nkind = 'host'\nsocket = 'a'", {"m.toml:3", "socket"}));
  EXPECT_TRUE(Refuses("\n[[bank]]\nsize = '1G'", {"m.toml:2", "kind: is missing"}));
}

TEST_F(ConfigReader, AKeyGivenTwiceIsRefused) {
  EXPECT_TRUE(Refuses("[[bank]]\nkind = 'host'\nKind = 'gpu'", {"m.toml:", "twice"}));
  EXPECT_TRUE(RefusesSpecs({"kind=host,size=1G,size=2G"}, {"twice"}));
}

TEST_F(ConfigReader, BadSyntaxShowsTheLine) {
  EXPECT_TRUE(Refuses("[[bank]]\nsize = 4GiB", {"m.toml:2", "size = 4GiB", "quotes"}));
  EXPECT_TRUE(Refuses("[[bank]]\nkind =\u00A0'host'", {"m.toml:2", "no-break space"}));
  EXPECT_TRUE(RefusesSpecs({"host"}, {"not key=value"}));
}

TEST_F(ConfigReader, AValueRemembersItsLine) {
  const Config config = Load("[[bank]]\nkind = 'host'\nsize = '1,5G'\nnuma_node = -1");
  EXPECT_TRUE(test::Fails([&] { SizeOf(config.banks[0]); }, Code::kInvalidArgument,
                          {"m.toml:3: size", "1,5G"}));
  EXPECT_TRUE(test::Fails([&] { config.banks[0].settings.Get("numa_node", "").Number(); },
                          Code::kInvalidArgument, {"m.toml:4: numa_node"}));
}

TEST_F(ConfigReader, ANameMeansOneBank) {
  EXPECT_TRUE(RefusesSpecs({"kind=host", "kind=host,name=HOST"}, {"already named"}));
  for (const std::string& name : std::vector<std::string>{"", "1", "\x1b", std::string(65, 'n')}) {
    EXPECT_TRUE(RefusesSpecs({"kind=host,name=" + name}, {"cannot name a bank"}));
  }
}

TEST_F(ConfigReader, OverflowLeadsSomewhereAndEnds) {
  EXPECT_TRUE(RefusesSpecs({"kind=host,overflow=ssd"}, {"no bank \"ssd\"", "0 \"host\""}));
  EXPECT_TRUE(RefusesSpecs({"kind=host,overflow=0"}, {"host -> host"}));
  EXPECT_TRUE(RefusesSpecs(
      {"name=a,kind=host,overflow=b", "name=b,kind=host,overflow=c", "name=c,kind=host,overflow=b"},
      {"c -> b -> c", "cycle"}));
}

TEST_F(ConfigReader, ASocketMustNameAFileThatCanBeBound) {
  EXPECT_TRUE(Refuses("socket = '/run/'", {"does not name a file"}));
  EXPECT_TRUE(Refuses("", {"--socket", "80"}, {.socket = "/run/" + std::string(81, 's')}));
}

TEST_F(ConfigReader, EverythingHasALimit) {
  std::string banks;
  std::string dotted;
  for (int i = 0; i < 257; ++i) banks += fmt::format("[[bank]]\nkind='host'\nname='b{}'\n", i);
  for (int i = 0; i < 100'000; ++i) dotted += "a.";
  EXPECT_TRUE(Refuses(banks, {"256 banks"}));
  EXPECT_TRUE(Refuses(dotted + "a = 1", {"m.toml:1", "4.0 KiB"}));
  EXPECT_TRUE(Refuses(std::string(kMiB + 1, '\n'), {"1.0 MiB"}));
}

TEST_F(ConfigReader, ANamedFileMustExist) {
  const std::string path = directory_.path() / "absent.toml";
  EXPECT_TRUE(
      test::Fails([&] { LoadConfig({.config = path}); }, Code::kInternal, {path, "No such file"}));
}

}  // namespace
}  // namespace mtier::daemon
