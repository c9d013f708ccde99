// FP8 with a scale for each vector, which goes to the sideband tensor. A vector is 16 bytes of the
// narrowest type, so here 16 elements. Those past `count` are 0, and are not stored.
__device__ void vector(int64_t index, int count, Sideband scales, float8_e4m3fn* out,
                       const bfloat16* in) {
  float largest = 1e-30f;
  for (int i = 0; i < 16; ++i) largest = fmaxf(largest, fabsf(in[i]));
  const float inverse = 448 / largest;
  for (int i = 0; i < 16; ++i) out[i] = in[i] * inverse;
  scales.set<float>(index / 16, largest / 448);
}
