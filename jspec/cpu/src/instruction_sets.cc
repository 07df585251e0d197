#include "instruction_sets.h"

namespace jspec {
namespace {

std::vector<InstructionSet> detect() {
#if defined(__x86_64__)
  std::vector<InstructionSet> sets = {{"portable", portable::kKernels}};
  // Every CPU with these two has F16C too.
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return sets;
  sets.push_back({"avx2", avx2::kKernels});

  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))) {
    return sets;
  }
  Kernels kernels = avx512::kKernels;
  sets.push_back({"avx512", kernels});

  if (!__builtin_cpu_supports("avx512vnni")) return sets;
  kernels.multiply_rounded = avx512_vnni::multiply_rounded;
  sets.push_back({"avx512_vnni", kernels});

  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  kernels.multiply_bfloat16 = avx512_bf16::multiply_bfloat16;
  sets.push_back({"avx512_bf16", kernels});
  return sets;
#elif defined(__aarch64__)
  return {{"neon", portable::kKernels}};
#else
  return {{"portable", portable::kKernels}};
#endif
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace jspec

// The name of each instruction set that this CPU can run, slowest first, and then null.
extern "C" __attribute__((visibility("default"))) const char* jspec_instruction_set(
    uint32_t index) {
  const auto& sets = jspec::instruction_sets();
  return index < sets.size() ? sets[index].name : nullptr;
}
