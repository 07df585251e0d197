// What each kernel is given. The kernels are written once, and compiled for each instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "threads.h"

// The code between these may use the named instructions. Standard headers must come before, or the
// linker could pick a copy of an inline function that this CPU can't run.
#define JSPEC_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define JSPEC_BEGIN_TARGET(features) \
  JSPEC_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JSPEC_END_TARGET JSPEC_PRAGMA(clang attribute pop)
#else
#define JSPEC_BEGIN_TARGET(features) \
  JSPEC_PRAGMA(GCC push_options) JSPEC_PRAGMA(GCC target(features))
#define JSPEC_END_TARGET JSPEC_PRAGMA(GCC pop_options)
#endif
#define JSPEC_INLINE inline __attribute__((always_inline))
#define JSPEC_UNROLL JSPEC_PRAGMA(GCC unroll 16)

namespace jspec {

// These and the enums are also in matrices.py and products.py, which describe the layouts.
constexpr int64_t kPanel = 32;  // outputs that lie side by side
constexpr int64_t kGroup = 32;  // inputs; a row is padded to a multiple, and a scale is for one

enum class Format : int32_t { kBfloat16, kFloat16, kFloat32, kInt8, kInt4, kFp8 };
enum class Gate : int32_t { kNone, kSilu, kTanhGelu };

// x / sqrt(mean(x²) + epsilon) * (weight + offset), or nothing if there is no weight.
struct RmsNorm {
  const float* weight;
  float epsilon, offset;
};

// Of a quantised matrix, [panels, groups, kPanel] each. It has one of the two kinds of scales.
struct Groups {
  int64_t count, size;     // in a row; the inputs of each
  const uint16_t* scales;  // bfloat16
  const float* wide_scales;
  const uint16_t* zeros;  // bfloat16, or null
};

// y = residual + scale * gate(norm(x) @ matrix.T + bias). What isn't wanted is null.
struct Product {
  int64_t rows, inputs, outputs;
  const float* x;
  RmsNorm norm;
  bool in_bfloat16;  // whether to round what the matrix multiplies
  Format format;
  const uint32_t* words;
  const uint32_t* lower_words;  // of kFloat32
  Groups groups;
  const float* bias;
  int64_t bias_stride;  // from row to row; 0 if they share one
  Gate gate;            // applied to even outputs, each of which multiplies the next
  float scale;
  const float* residual;
  float* y;
};

// y = bias + the update of each row's own adapter for norm(x). The factors are as in low_rank.py.
struct LowRank {
  int64_t rows, inputs, outputs;
  int64_t slot_count, parts, rank;  // S, P
  const float* x;
  RmsNorm norm;
  const int32_t* slots;  // of each row; outside the S it has no adapter
  const float *downs, *ups;
  const int32_t *ranks, *shares;
  const float* bias;
  float* y;
};

// Splits a fused projection into heads, and normalises and rotates the queries and keys.
struct HeadSplit {
  int64_t live;                           // of the B * T tokens
  int64_t tokens, kv_heads, group, size;  // T, H, G, D
  const float* qkv;                       // [B, T, H, G + 2, D]
  RmsNorm query_norm, key_norm;
  int64_t angles;
  const float *cos, *sin;  // [B, T, angles]
  float* queries;          // [B, T, H * G, D]
  float *keys, *values;    // [B, H, T, D]
};

// Where each row's slots lie in a cache of [N, H, P, D]. Every entry in use is a page of it.
struct PageTable {
  int64_t width, page_size;  // W, P
  const int32_t* pages;      // [B, W]

  int64_t capacity() const { return width * page_size; }
  const int32_t* operator[](int64_t row) const { return pages + row * width; }

  // Counted in vectors of D.
  int64_t place(int64_t row, int64_t slot, int64_t head, int64_t heads) const {
    return ((*this)[row][slot / page_size] * heads + head) * page_size + slot % page_size;
  }
};

// The keys that one token sees, in the order of their positions.
struct Sight {
  int64_t token, row;
  int64_t begin, length;  // first the slots from `begin` up to `length`, which are their positions
  const int32_t* later;   // then these slots, among which ~m is the row's new key m
  int64_t later_count;
  int64_t first_slot, end_slot;  // the bounds of all those slots
};

struct Attention {
  int64_t kv_heads, group, size;  // H, G, D
  PageTable table;
  const Sight* sights;  // those of a row are adjacent
  int64_t sight_count;
  const float* queries;                      // [tokens, H * G, D]
  const float *cached_keys, *cached_values;  // [N, H, P, D]
  int64_t new_keys;                          // M
  const float *keys, *values;                // [B, H, M, D], which are in no cache
  float scale, cap;                          // no cap is 0
  float* output;                             // [tokens, H * G, D]
};

// These three are as in sampling.py and logits.py, for one row.
struct Sampling {
  float temperature;
  int32_t top_k;
  float top_p, min_p;

  bool is_greedy() const { return !(temperature > 0); }
  float divisor() const { return std::max(temperature, 1e-30f); }
};

struct Normalizer {
  float peak, log_total;
};

struct Softmax {
  Normalizer raw;
  float floor, log_total;
  int32_t only;
};

struct Pick {
  Normalizer raw;
  int32_t token;
};

// With a token, this decides its noise.
struct Noise {
  uint32_t key0, key1, position;
};

using Multiply = void(const Product&, const Threads&);

struct Kernels {
  Multiply* multiply_exact;
  Multiply* multiply_bfloat16;
  Multiply* multiply_dequantized;
  Multiply* multiply_rounded;
  void (*add_scaled)(float* totals, const float* values, float factor, int64_t size);
  void (*add_low_rank)(const LowRank&, const Threads&);
  void (*split_heads)(const HeadSplit&, const Threads&);
  void (*attend)(const Attention&, const Threads&);
  // Each of these takes one row.
  Normalizer (*normalize)(const float* logits, int64_t size);
  Softmax (*softmax)(const float* logits, int64_t size, const Sampling&);
  Pick (*pick)(const float* logits, int64_t size, const Sampling&, const Noise&);
  void (*top_tokens)(const float* logits, int64_t size, int64_t count, float* best,
                     int32_t* tokens);
  void (*fill_with_noise)(const Noise&, const int32_t* tokens, int64_t count, float* to);
};

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_vnni { Multiply multiply_rounded; }
namespace avx512_bf16 { Multiply multiply_bfloat16; }
// clang-format on

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Memory that this thread reuses from call to call, with one buffer for each `Tag`.
template <class T, class Tag = T>
T* scratch(int64_t count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = ceil_div(count * sizeof(T), sizeof(Line));
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<T*>(lines.data());
}

}  // namespace jspec
