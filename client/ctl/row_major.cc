// A tensor is cut into tiles. Each is read as runs that are contiguous in the block, reordered in
// memory, and handed on as runs that are contiguous in row-major order. Tiles are shaped to make
// both kinds of run long, so a tensor that is row-major already moves in plain chunks.
#include "client/ctl/row_major.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "common/sizes.h"

namespace mtier::ctl {
namespace {

constexpr uint64_t kTileBytes = 4 * kMiB;

// Lengths are in elements, and strides in bytes.
struct Axis {
  uint64_t length = 0;
  uint64_t stored_stride = 0;
  uint64_t row_major_stride = 0;
  uint64_t tile = 1;
  uint64_t start = 0;        // of the present tile
  uint64_t tile_stride = 0;  // in the present tile, as it was read

  uint64_t extent() const { return std::min(tile, length - start); }
};

// Innermost first.
using Order = std::vector<Axis*>;
using Stride = uint64_t Axis::*;

// Visits the offset of each element of the present tile, along these axes only.
template <typename Visit>
void Walk(std::span<Axis* const> axes, Stride stride, uint64_t offset, const Visit& visit) {
  std::vector<uint64_t> index(axes.size());
  for (;;) {
    visit(offset);
    size_t i = 0;
    for (; i < axes.size() && ++index[i] == axes[i]->extent(); ++i) {
      offset -= (std::exchange(index[i], 0) - 1) * (axes[i]->*stride);
    }
    if (i == axes.size()) return;
    offset += axes[i]->*stride;
  }
}

// Visits the offset and length of each contiguous run of the present tile.
template <typename Visit>
void WalkRuns(const Order& order, Stride stride, uint64_t item_bytes, const Visit& visit) {
  uint64_t origin = 0;
  for (const Axis* axis : order) origin += axis->start * (axis->*stride);
  uint64_t run = item_bytes;
  size_t inner = 0;
  while (inner < order.size() && order[inner]->*stride == run) run *= order[inner++]->extent();
  Walk(std::span(order).subspan(inner), stride, origin, [&](uint64_t at) { visit(at, run); });
}

// The first axis that a tile does not span, or none; and the elements in a run.
std::pair<Axis*, uint64_t> Frontier(const Order& order) {
  uint64_t run = 1;
  for (Axis* axis : order) {
    run *= axis->tile;
    if (axis->tile < axis->length) return {axis, run};
  }
  return {nullptr, run};
}

// Doubles whichever kind of run is shorter, while the tile fits. Returns its bytes.
uint64_t ShapeTile(const Order& stored, const Order& row_major, uint64_t item_bytes) {
  uint64_t bytes = item_bytes;
  while (2 * bytes <= kTileBytes) {
    const auto [read_axis, read_run] = Frontier(stored);
    const auto [written_axis, written_run] = Frontier(row_major);
    Axis* axis = read_run < written_run ? read_axis : written_axis;
    if (axis == nullptr) break;
    bytes /= axis->tile;
    axis->tile = std::min(2 * axis->tile, axis->length);
    bytes *= axis->tile;
  }
  return bytes;
}

bool NextTile(const Order& order) {
  for (Axis* axis : order) {
    axis->start += axis->tile;
    if (axis->start < axis->length) return true;
    axis->start = 0;
  }
  return false;
}

template <size_t kItemBytes>
void Gather(const Order& row_major, const std::byte* from, std::byte* to) {
  const uint64_t count = row_major.front()->extent();
  const uint64_t step = row_major.front()->tile_stride;
  Walk(std::span(row_major).subspan(1), &Axis::tile_stride, 0, [&](uint64_t offset) {
    std::byte* const row = std::exchange(to, to + count * kItemBytes);
    const std::byte* const first = from + offset;
    for (uint64_t i = 0; i < count; ++i) {
      std::memcpy(row + i * kItemBytes, first + i * step, kItemBytes);
    }
  });
}

void Reorder(const Order& stored, const Order& row_major, uint64_t item_bytes,
             const std::byte* from, std::byte* to) {
  uint64_t stride = item_bytes;
  for (Axis* axis : stored) axis->tile_stride = std::exchange(stride, stride * axis->extent());
  if (item_bytes == 1) Gather<1>(row_major, from, to);
  if (item_bytes == 2) Gather<2>(row_major, from, to);
  if (item_bytes == 4) Gather<4>(row_major, from, to);
  if (item_bytes == 8) Gather<8>(row_major, from, to);
}

// Innermost first, without those of length 1, whose strides mean nothing.
std::vector<Axis> AxesOf(const Tensor& tensor) {
  std::vector<Axis> axes;
  uint64_t stride = tensor.item_bytes;
  for (size_t i = tensor.shape.size(); i-- > 0;) {
    if (tensor.shape[i] == 1) continue;
    const uint64_t stored = tensor.strides.empty() ? stride : tensor.strides[i] * tensor.item_bytes;
    axes.push_back(
        {.length = tensor.shape[i], .stored_stride = stored, .row_major_stride = stride});
    stride *= tensor.shape[i];
  }
  return axes;
}

}  // namespace

void RowMajorReader::Read(const Tensor& tensor, const Sink& sink) {
  if (tensor.bytes() == 0) return;
  const uint64_t item_bytes = tensor.item_bytes;
  std::vector<Axis> axes = AxesOf(tensor);
  Order row_major(axes.size());
  std::iota(row_major.begin(), row_major.end(), axes.data());
  Order stored = row_major;
  std::ranges::stable_sort(stored, {}, &Axis::stored_stride);
  const bool in_order = stored == row_major;

  const uint64_t tile_bytes = ShapeTile(stored, row_major, item_bytes);
  if (as_stored_.size() < tile_bytes) as_stored_.resize(tile_bytes);
  if (!in_order && reordered_.size() < tile_bytes) reordered_.resize(tile_bytes);
  std::vector<mtier_span> spans;
  do {
    spans.clear();
    std::byte* next = as_stored_.data();
    WalkRuns(stored, &Axis::stored_stride, item_bytes, [&](uint64_t offset, uint64_t length) {
      spans.push_back(block_.Span(next, tensor.offset + offset, length));
      next += length;
    });
    client_.ReadAsync(spans).Wait();
    if (!in_order) Reorder(stored, row_major, item_bytes, as_stored_.data(), reordered_.data());
    next = in_order ? as_stored_.data() : reordered_.data();
    WalkRuns(row_major, &Axis::row_major_stride, item_bytes, [&](uint64_t offset, uint64_t length) {
      sink(offset, {next, length});
      next += length;
    });
  } while (NextTile(row_major));
}

}  // namespace mtier::ctl
