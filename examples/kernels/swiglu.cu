// SwiGLU, silu(gate) * up, in one pass over memory. The parameters name the types: references are
// outputs, and values are inputs.
__device__ void element(int64_t index, int64_t sideband, bfloat16& out, bfloat16 gate,
                        bfloat16 up) {
  out = gate / (1 + expf(-gate)) * up;
}
