#pragma once

#include <vector>

#include "kernels.h"

namespace jspec {

struct InstructionSet {
  const char* name;
  Kernels kernels;
};

// Those that this CPU can run, slowest first.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace jspec
