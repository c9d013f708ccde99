// A tensor is cut into tiles. Each is read as runs that are contiguous in the block, reordered in
// memory, and handed on as runs that are contiguous in row-major order. The cuts keep both kinds of
// run long, so a tensor that is row-major already moves in plain chunks.
#include "client/ctl/row_major.h"

#include <algorithm>
#include <cstring>

#include "common/sizes.h"

namespace mtier::ctl {
namespace {

constexpr uint64_t kTileBytes = 4 * kMiB;

// One dimension of a tile. Strides are in bytes.
struct Axis {
  uint64_t start, length;
  uint64_t stored_stride, row_major_stride;
  uint64_t buffer_stride = 0;  // in the tile as it was read
};

// Innermost axis first.
using Tile = std::vector<Axis>;
using Stride = uint64_t Axis::*;

// Visits the offset of each element, along these axes only.
void Walk(std::span<const Axis> axes, Stride stride, uint64_t offset, const auto& visit) {
  std::vector<uint64_t> index(axes.size());
  for (;;) {
    visit(offset);
    size_t i = 0;
    for (; i < axes.size() && ++index[i] == axes[i].length; ++i) {
      offset -= (std::exchange(index[i], 0) - 1) * (axes[i].*stride);
    }
    if (i == axes.size()) return;
    offset += axes[i].*stride;
  }
}

// Visits the offset and length of each contiguous run, by rising offset.
void WalkRuns(Tile tile, Stride stride, uint64_t item_bytes, const auto& visit) {
  std::ranges::stable_sort(tile, {}, stride);
  uint64_t origin = 0;
  for (const Axis& axis : tile) origin += axis.start * (axis.*stride);
  uint64_t run = item_bytes;
  size_t inner = 0;
  while (inner < tile.size() && tile[inner].*stride == run) run *= tile[inner++].length;
  Walk(std::span(tile).subspan(inner), stride, origin, [&](uint64_t at) { visit(at, run); });
}

template <size_t kItemBytes>
void Gather(const Tile& tile, const std::byte* from, std::byte* to) {
  const uint64_t count = tile.front().length;
  const uint64_t step = tile.front().buffer_stride;
  Walk(std::span(tile).subspan(1), &Axis::buffer_stride, 0, [&](uint64_t offset) {
    std::byte* const row = std::exchange(to, to + count * kItemBytes);
    const std::byte* const first = from + offset;
    for (uint64_t i = 0; i < count; ++i) {
      std::memcpy(row + i * kItemBytes, first + i * step, kItemBytes);
    }
  });
}

void Reorder(Tile tile, uint64_t item_bytes, const std::byte* from, std::byte* to) {
  std::ranges::stable_sort(tile, {}, &Axis::stored_stride);
  uint64_t stride = item_bytes;
  for (Axis& axis : tile) axis.buffer_stride = std::exchange(stride, stride * axis.length);
  std::ranges::sort(tile, {}, &Axis::row_major_stride);
  if (item_bytes == 1) Gather<1>(tile, from, to);
  if (item_bytes == 2) Gather<2>(tile, from, to);
  if (item_bytes == 4) Gather<4>(tile, from, to);
  if (item_bytes == 8) Gather<8>(tile, from, to);
}

// Without the axes of length 1, whose strides mean nothing.
Tile WholeTensor(const Tensor& tensor) {
  Tile tile;
  uint64_t stride = tensor.item_bytes;
  for (size_t i = tensor.shape.size(); i-- > 0; stride *= tensor.shape[i]) {
    const uint64_t stored = tensor.strides.empty() ? stride : tensor.strides[i] * tensor.item_bytes;
    if (tensor.shape[i] > 1) tile.push_back({0, tensor.shape[i], stored, stride});
  }
  return tile;
}

// Halves a tile along the axis that leaves the longest runs, and returns the first half.
Tile CutOffHalf(Tile& tile) {
  const auto axis = std::ranges::max_element(tile, {}, [](const Axis& one) {
    return one.length / 2 * std::min(one.stored_stride, one.row_major_stride);
  });
  Tile first = tile;
  const uint64_t half = first[axis - tile.begin()].length /= 2;
  axis->start += half;
  axis->length -= half;
  return first;
}

}  // namespace

void ReadRowMajor(const Client& client, const Block& block, const Tensor& tensor,
                  const std::function<void(uint64_t, std::span<const std::byte>)>& sink) {
  if (tensor.bytes() == 0) return;
  const uint64_t item_bytes = tensor.item_bytes;
  const uint64_t tile_bytes = std::min(tensor.bytes(), kTileBytes);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(2 * tile_bytes);
  for (std::vector<Tile> pending = {WholeTensor(tensor)}; !pending.empty();) {
    Tile& tile = pending.back();
    uint64_t bytes = item_bytes;
    for (const Axis& axis : tile) bytes *= axis.length;
    if (bytes > kTileBytes) {
      pending.push_back(CutOffHalf(tile));
      continue;
    }
    std::byte* next = buffer.get();
    std::vector<mtier_span> spans;
    WalkRuns(tile, &Axis::stored_stride, item_bytes, [&](uint64_t offset, uint64_t length) {
      spans.push_back(
          block.Span(std::exchange(next, next + length), tensor.offset + offset, length));
    });
    client.ReadAsync(spans).Wait();
    next = buffer.get();
    if (!std::ranges::is_sorted(tile, {}, &Axis::stored_stride)) {
      next += tile_bytes;
      Reorder(tile, item_bytes, buffer.get(), next);
    }
    WalkRuns(tile, &Axis::row_major_stride, item_bytes, [&](uint64_t offset, uint64_t length) {
      sink(offset, {std::exchange(next, next + length), length});
    });
    pending.pop_back();
  }
}

}  // namespace mtier::ctl
