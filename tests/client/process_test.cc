// Forks, and a process's limits.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "tests/client/support.h"

namespace mtier::test {
namespace {

// TSan ends a child whose new thread reuses the stack, and so the id, of a thread that was joinable
// at the fork. Even a detached one is, as it starts. This makes the old stacks too small to reuse.
void DoubleThreadStacks() {
  pthread_attr_t attributes;
  size_t size = 0;
  pthread_getattr_default_np(&attributes);
  pthread_attr_getstacksize(&attributes, &size);
  pthread_attr_setstacksize(&attributes, 2 * size);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

// The child exits with 0 if `body` returns true.
pid_t Fork(const std::function<bool()>& body) {
  if (const pid_t child = fork()) return child;
  alarm(kPatience.count());
  DoubleThreadStacks();
  try {
    _exit(body() ? 0 : 1);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "in the child: %s\n", error.what());
    _exit(2);
  }
}

int StatusOf(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

// Holds one process until another opens it, or all others have ended.
class Latch {
 public:
  Latch() {
    int ends[2] = {};
    EXPECT_EQ(pipe(ends), 0);
    out_.Reset(ends[0]);
    in_.Reset(ends[1]);
  }
  void Open() const { EXPECT_EQ(write(in_.get(), "", 1), 1); }
  bool Wait() {
    in_.Reset();
    char byte = 0;
    return read(out_.get(), &byte, 1) == 1;
  }

 private:
  Fd out_;
  Fd in_;
};

class Process : public testing::Test {
 protected:
  Daemon daemon_;
  Client client_ = daemon_.Connect();
};

TEST_F(Process, ForksWithCallsAndTransfersInFlightHarmNobody) {
  const Block kept = Stored(client_, kMiB, 1);
  std::atomic<bool> done = false;
  auto calls = InBackground([&] {
    while (!done) {
      client_.Reserve(8 * kMiB);
      client_.Trim();
    }
  });
  auto transfers = InBackground([&] {
    std::string bytes(kMiB, '\0');
    while (!done) kept.ReadAsync(bytes.data()).Wait();
  });
  for (int i = 0; i < 200 && !HasFailure(); ++i) {
    const auto child = [&] { return i % 8 != 0 || Holds(Stored(client_, kMiB, i), i); };
    EXPECT_EQ(StatusOf(Fork(child)), 0) << "child " << i;
  }
  done = true;
  calls.get();
  transfers.get();
  EXPECT_TRUE(Holds(kept, 1));
  client_.Trim();
  EXPECT_TRUE(Eventually([&] { return daemon_.LeasedBytes() == client_.Usage().leased_bytes; }));
}

TEST_F(Process, AChildIsRefusedItsParentsHandlesAndMayDropThem) {
  Block block = Stored(client_, kMiB, 1);
  std::string bytes(kMiB, '\0');
  Transfer read = block.ReadAsync(bytes.data());
  const auto child = [&] {
    const Block own = Stored(client_, kMiB, 2);
    const bool refused = Gives([&] { Holds(block, 1); }, MTIER_INVALID_ARGUMENT, "fork") &&
                         Gives([&] { read.Wait(); }, MTIER_INVALID_ARGUMENT, "fork");
    read = {};
    block = {};
    return refused && Holds(own, 2);
  };
  EXPECT_EQ(StatusOf(Fork(child)), 0);
  read.Wait();
  EXPECT_TRUE(Holds(block, 1));
}

TEST_F(Process, AChildGetsCallbacksOfItsOwnAndNoneOfItsParents) {
  const std::string bytes = Pattern(kMiB, 1);
  const Transfer parents = client_.Allocate(kMiB).WriteAsync(bytes.data());
  const auto child = [&] {
    const auto never = [](void*, mtier_status) { _exit(3); };
    Callback own;
    own.Follow(client_.Allocate(kMiB).WriteAsync(bytes.data()));
    return mtier_transfer_then(parents.get(), never, nullptr) == MTIER_INVALID_ARGUMENT &&
           own.Came(kPatience) && own.status == MTIER_OK;
  };
  EXPECT_EQ(StatusOf(Fork(child)), 0);
  parents.Wait();
}

TEST_F(Process, ASmallCopyIsDoneInTheCallAndSoIsItsCallback) {
  const Transfer write = client_.Allocate(4 * kKiB).WriteAsync(Pattern(4 * kKiB, 1).data());
  EXPECT_EQ(write.get(), nullptr);
  Callback callback;
  callback.Follow(write);
  EXPECT_EQ(callback.thread, std::this_thread::get_id());
  EXPECT_EQ(callback.status, MTIER_OK);
  EXPECT_EQ(mtier_transfer_then(nullptr, nullptr, nullptr), MTIER_INVALID_ARGUMENT);
}

TEST_F(Process, AChildReadsAViewAndItsWritesStayItsOwn) {
  Block block = Stored(client_, kMiB, 1);
  auto* view = static_cast<char*>(block.View());
  const auto child = [&] {
    const bool whole = std::string_view(view, kMiB) == Pattern(kMiB, 1);
    std::memset(view, 'x', kMiB);
    return whole && StatusOf(Fork([&] { return view[kMiB - 1] == 'x'; })) == 0;
  };
  EXPECT_EQ(StatusOf(Fork(child)), 0);
  EXPECT_TRUE(Holds(block, 1));
}

TEST_F(Process, WhatAChildViewsIsUsedAgainOnlyOnceItsDescendantsHaveGone) {
  Block block = Stored(client_, kMiB, 1);
  const auto* view = static_cast<char*>(block.View());
  Latch freed;
  Latch whole;
  const auto grandchild = [&] {
    if (freed.Wait() && std::string_view(view, kMiB) == Pattern(kMiB, 1)) whole.Open();
    return true;
  };
  EXPECT_EQ(StatusOf(Fork([&] { return Fork(grandchild) > 0; })), 0);
  block = {};
  // No child has seen this one, so it is free at once.
  void* const other = Stored(client_, kMiB, 2).View();
  EXPECT_NE(other, view);
  EXPECT_EQ(Stored(client_, kMiB, 3).View(), other);
  freed.Open();
  EXPECT_TRUE(whole.Wait());
  EXPECT_TRUE(Eventually([&] {
    client_.Trim();
    return client_.Usage().leased_bytes == 0;
  }));
}

TEST_F(Process, AnIdleChildDoesNotKeepAKilledParentsLeases) {
  Latch forked;
  Latch finished;
  const pid_t parent = Fork([&] {
    const Block block = Stored(client_, 48 * kMiB, 1);
    return StatusOf(Fork([&] {
             forked.Open();
             return finished.Wait();
           })) == 0;
  });
  ASSERT_GT(parent, 0);
  EXPECT_TRUE(forked.Wait());
  kill(parent, SIGKILL);
  EXPECT_TRUE(WIFSIGNALED(StatusOf(parent)));
  EXPECT_EQ(client_.Allocate(64 * kMiB).bank_id(), 0U);
  finished.Open();
}

TEST_F(Process, AtTheDescriptorLimitTheErrorNamesItAndNoLeaseStays) {
  const auto child = [&] {
    const rlimit limit = {128, 128};
    setrlimit(RLIMIT_NOFILE, &limit);
    std::vector<Block> blocks(10'000);
    for (Block& block : blocks) block = client_.Allocate(100);
    std::vector<Fd> hoard;
    while (hoard.emplace_back(dup(STDERR_FILENO))) {
    }
    const bool named =
        Gives([&] { client_.Allocate(32 * kMiB); }, MTIER_OUT_OF_MEMORY, "RLIMIT_NOFILE") &&
        Gives([&] { daemon_.Connect(); }, MTIER_OUT_OF_MEMORY, "RLIMIT_NOFILE");
    hoard.clear();
    return named &&
           Eventually([&] { return daemon_.LeasedBytes() == client_.Usage().leased_bytes; });
  };
  EXPECT_EQ(StatusOf(Fork(child)), 0);
}

// Any system call of this thread but its process's exit kills the process.
bool ForbidSystemCalls() {
  sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)};
  const sock_fprog program = {std::size(steps), steps};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST_F(Process, WarmAllocateAndFreeMakeNoSystemCall) {
  if (StatusOf(Fork([] { return syscall(SYS_exit_group, !ForbidSystemCalls()) == 0; })) != 0) {
    GTEST_SKIP() << "seccomp filters are not allowed here";
  }
  const auto child = [&] {
    std::vector<Block> blocks(64);
    const auto churn = [&] {
      for (uint64_t i = 0; i < 20'000; ++i) {
        blocks[i * 7 % blocks.size()] = client_.Allocate(i * 7919 % 65536, "ram");
      }
      for (Block& block : blocks) block.Free();
    };
    churn();
    if (!ForbidSystemCalls()) return false;
    churn();
    return syscall(SYS_exit_group, 0) == 0;
  };
  EXPECT_EQ(StatusOf(Fork(child)), 0);
}

}  // namespace
}  // namespace mtier::test
