// Both of SwiGLU's gradients at once.
__device__ void element(int64_t index, int64_t sideband, bfloat16& gate_gradient,
                        bfloat16& up_gradient, bfloat16 gradient, bfloat16 gate, bfloat16 up) {
  const float sigmoid = 1 / (1 + expf(-gate));
  gate_gradient = gradient * up * sigmoid * (1 + gate * (1 - sigmoid));
  up_gradient = gradient * gate * sigmoid;
}
