// Casts to FP8, and writes one scale for each vector to the sideband tensor. A vector is 16 bytes
// of the narrowest type, which here is 16 elements. Past `count`, inputs are 0 and outputs are
// dropped.
__device__ void vector(int64_t index, int count, Sideband scales, float8_e4m3fn* out,
                       const bfloat16* in) {
  float largest = 1e-30f;
  for (int i = 0; i < 16; ++i) largest = fmaxf(largest, fabsf(in[i]));
  const float inverse = 448 / largest;
  for (int i = 0; i < 16; ++i) out[i] = in[i] * inverse;
  scales.set<float>(index / 16, largest / 448);
}
