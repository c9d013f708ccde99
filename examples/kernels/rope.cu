// Rotary position embedding of x, whose shape is [tokens, heads, 128]. The inputs are x, x again,
// and tables of cosines and sines of shape [positions, 64]. The sideband tensor holds each token's
// position. The sideband value is the number of heads.
constexpr int kWidth = 128;
constexpr int kHalf = kWidth / 2;

__device__ int64_t input_index(int input, int64_t index, Sideband sideband) {
  if (input == 0) return index;
  if (input == 1) return index ^ kHalf;  // its partner, in the other half of the head
  const uint32_t token = uint32_t(index / kWidth) / uint32_t(sideband.value);
  return sideband.get<int64_t>(token) * kHalf + index % kHalf;
}

__device__ void element(int64_t index, int64_t heads, bfloat16& out, bfloat16 x, bfloat16 partner,
                        float cosine, float sine) {
  out = x * cosine + (index & kHalf ? partner * sine : -partner * sine);
}
