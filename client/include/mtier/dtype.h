/* Part of <mtier/mtier.h>: the types of elements, named as in PyTorch. */
#ifndef MTIER_DTYPE_H_
#define MTIER_DTYPE_H_

/* NOLINTNEXTLINE(modernize-use-using): this is C. */
typedef enum mtier_dtype {
  /* Bytes with no meaning, or a type that is not listed. */
  MTIER_OPAQUE = 0,
  MTIER_FLOAT64 = 1,
  MTIER_FLOAT32 = 2,
  MTIER_FLOAT16 = 3,
  MTIER_BFLOAT16 = 4,
  MTIER_FLOAT8_E5M2 = 5,
  /* A cast to it turns what is too large into NaN. */
  MTIER_FLOAT8_E4M3FN = 6,
  MTIER_BOOL = 7,
  MTIER_INT8 = 8,
  MTIER_INT16 = 9,
  MTIER_INT32 = 10,
  MTIER_INT64 = 11,
  MTIER_UINT8 = 12,
  MTIER_UINT16 = 13,
  MTIER_UINT32 = 14,
  MTIER_UINT64 = 15,

  /* The rest are only forms in which a transfer stores floating elements. */

  /* The bits of MTIER_FLOAT8_E4M3FN, but what is too large becomes 448. */
  MTIER_FLOAT8_E4M3FN_SATURATED = 64,
  /* Records of 256 bytes: 16 of scales, then up to 240 elements of one byte. The last record may
   * be short. Only libmtier reads it, and each 16 elements must be read together. */
  MTIER_SCALED_FP8 = 65
} mtier_dtype;

#endif /* MTIER_DTYPE_H_ */
