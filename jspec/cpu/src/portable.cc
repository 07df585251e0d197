// 128-bit vectors, which every CPU has: NEON on arm64, and SSE2 on x86.
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

namespace jspec::portable {

constexpr int kLanes = 4;
typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));
typedef int16_t Shorts __attribute__((vector_size(16)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(16)));

JSPEC_INLINE Words load_shorts(const uint16_t* from) {
  return Words{from[0], from[1], from[2], from[3]};
}

#if defined(__aarch64__)
constexpr int kRegisters = 32;

JSPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

JSPEC_INLINE Floats widen_float16(Words words) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(words)));
}

JSPEC_INLINE Ints nibble_total(Ints pairs) { return vpaddlq_s16((Shorts)pairs); }
#else
constexpr int kRegisters = 16;

JSPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

JSPEC_INLINE Floats widen_float16(Words words) {
  const Ints size = (Ints)words & 0x7fff;
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  const Ints normal = (size << 13) + ((127 - 15) << 23), special = size << 13 | 0x7f800000;
  const Ints bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : special;
  return (Floats)((Words)bits | (words & 0x8000) << 16);
}

JSPEC_INLINE Ints nibble_total(Ints pairs) {
  return ((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16);
}
#endif

// The sums are 16 bits wide, two to a lane.
JSPEC_INLINE Ints add_nibble_products(Ints sums, Words codes, Words inputs) {
  const UnsignedShorts weights = (UnsignedShorts)codes;
  const Shorts even = (Shorts)((UnsignedShorts)inputs << 8) >> 8, odd = (Shorts)inputs >> 8;
  return (Ints)((Shorts)sums + (Shorts)(weights & 0xff) * even + (Shorts)(weights >> 8) * odd);
}

JSPEC_INLINE Ints add_byte_products(Ints sums, Words codes, Words inputs) {
  return sums + nibble_total(add_nibble_products(Ints{}, codes, inputs));
}

#include "all_kernels.h"

}  // namespace jspec::portable
