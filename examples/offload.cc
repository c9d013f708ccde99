// Moves a buffer into a bank and back.
//
//   c++ offload.cc $(pkg-config --cflags --libs mtier) -o offload
//   mtierctl run -- ./offload
#include <cstdio>
#include <mtier/mtier.hpp>
#include <numeric>
#include <vector>

int main() {
  try {
    mtier::Client client;
    std::vector<int> numbers(1 << 22);
    std::iota(numbers.begin(), numbers.end(), 0);

    // For GPU memory, give each copy a mtier::Where(device, stream) as well.
    mtier::Block block = client.Allocate(numbers.size() * sizeof(int));
    const mtier::Transfer transfer = block.WriteAsync(numbers.data());
    transfer.Wait();  // `numbers` must not change before this returns

    std::vector<int> back(numbers.size());
    block.Read(back.data());
    std::printf("%zu numbers came back from bank %u %s\n", back.size(), block.bank_id(),
                back == numbers ? "unchanged" : "changed");
    return back == numbers ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
