#include "client/base/dtypes.h"

#include "common/failure.h"

namespace mtier::client {
namespace {

struct Facts {
  uint32_t dtype;
  std::string_view name;
  int bytes;
  bool floating;
};

constexpr Facts kOpaque = {MTIER_OPAQUE, "another type", 0, false};
constexpr Facts kKnown[] = {
    {MTIER_FLOAT64, "float64", 8, true},
    {MTIER_FLOAT32, "float32", 4, true},
    {MTIER_FLOAT16, "float16", 2, true},
    {MTIER_BFLOAT16, "bfloat16", 2, true},
    {MTIER_FLOAT8_E5M2, "float8_e5m2", 1, true},
    {MTIER_FLOAT8_E4M3FN, "float8_e4m3fn", 1, true},
    {MTIER_FLOAT8_E4M3FN_SATURATED, "float8_e4m3fn_saturated", 1, true},
    {MTIER_SCALED_FP8, "scaled_fp8", 1, true},
    {MTIER_BOOL, "bool", 1, false},
    {MTIER_INT8, "int8", 1, false},
    {MTIER_INT16, "int16", 2, false},
    {MTIER_INT32, "int32", 4, false},
    {MTIER_INT64, "int64", 8, false},
    {MTIER_UINT8, "uint8", 1, false},
    {MTIER_UINT16, "uint16", 2, false},
    {MTIER_UINT32, "uint32", 4, false},
    {MTIER_UINT64, "uint64", 8, false},
};

const Facts& FactsOf(uint32_t dtype) {
  for (const Facts& facts : kKnown) {
    if (facts.dtype == dtype) return facts;
  }
  return kOpaque;
}

}  // namespace

std::string_view DtypeName(uint32_t dtype) { return FactsOf(dtype).name; }

int DtypeBytes(uint32_t dtype) { return FactsOf(dtype).bytes; }

bool Narrows(uint32_t own, uint32_t stored) {
  return FactsOf(own).floating && FactsOf(stored).floating && DtypeBytes(stored) < DtypeBytes(own);
}

void CheckNarrows(uint32_t own, uint32_t stored) {
  if (Narrows(own, stored)) return;
  Fail(Code::kInvalidArgument,
       "cannot store {} as {}. Give two floating types, of which the stored one is the narrower",
       DtypeName(own), DtypeName(stored));
}

}  // namespace mtier::client
