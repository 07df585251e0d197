// Every kernel, for inclusion in an instruction set's namespace. See vectors.h for what it needs.

// clang-format off
#include "vectors.h"
#include "attention.h"
#include "head_split.h"
#include "products.h"
#include "exact.h"
#include "dequantized.h"
#include "rounded.h"
#include "low_rank.h"
#include "noise.h"
#include "logits.h"
// clang-format on

const Kernels kKernels = {multiply_exact,   multiply_exact, multiply_dequantized,
                          multiply_rounded, add_scaled,     add_low_rank,
                          split_heads,      attend,         normalize,
                          softmax,          pick,           top_tokens,
                          fill_with_noise};
