// What the fake and a kernel that it has compiled for the host know of each other.
#pragma once

namespace fake_cuda {

struct Warp {
  unsigned block;
  unsigned blocks;
  unsigned first_thread;  ///< In its block.
  unsigned threads;       ///< Of its block.
  unsigned sm;
  long long cycles;

  /// Before each atomic: counts its cycles, and if it `changes` the word, lets other warps run.
  void (*before_atomic)(Warp* warp, const void* word, bool changes);
  void* grid;
};

}  // namespace fake_cuda
