// Every kernel, for inclusion in an instruction set's namespace. See vectors.h for what it needs.

// clang-format off
#include "vectors.h"
#include "attention.h"
#include "head_split.h"
#include "products.h"
#include "exact.h"
#include "quantized.h"
// clang-format on

const Kernels kKernels = {multiply_exact, multiply_exact, multiply_quantized, split_heads, attend};
