// What the handlers for XLA's FFI share. Each checks its shapes, since a kernel trusts them.
// An operand that isn't wanted is empty.
#pragma once

#include <initializer_list>
#include <new>
#include <string>

#include "instruction_sets.h"
#include "xla/ffi/api/ffi.h"

namespace jspec {

namespace ffi = xla::ffi;
template <size_t kRank>
using Floats = ffi::Buffer<ffi::F32, kRank>;
template <size_t kRank>
using Ints = ffi::Buffer<ffi::S32, kRank>;
template <size_t kRank>
using Result = ffi::Result<Floats<kRank>>;

template <class Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), buffer.dimensions().begin());
}

template <class Buffer>
bool is_empty_or(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  return buffer.element_count() == 0 || has_shape(buffer, shape);
}

template <class Buffer>
auto* or_null(const Buffer& buffer, int64_t offset = 0) {
  return buffer.element_count() ? buffer.typed_data() + offset : nullptr;
}

inline int64_t count_of(const Ints<0>& live, int64_t most) {
  return std::clamp<int64_t>(*live.typed_data(), 0, most);
}

inline ffi::Error refuse(const std::string& kernel, const std::string& culprit = "") {
  return ffi::Error::InvalidArgument("jspec's " + kernel + " was given operands that don't fit" +
                                     (culprit.empty() ? "" : ": " + culprit));
}

// Runs `kernel(kernels, threads)` with an instruction set's kernels, on XLA's threads.
template <class Kernel>
ffi::Error launch(ffi::ThreadPool& pool, int32_t instruction_set, const Kernel& kernel) {
  if (instruction_set < 0 || size_t(instruction_set) >= instruction_sets().size()) {
    return ffi::Error::InvalidArgument("this CPU lacks the instruction set that jspec asked for");
  }
  const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  try {
    kernel(instruction_sets()[instruction_set].kernels, Threads(pool.num_threads(), schedule));
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jspec's CPU kernels ran out of memory");
  }
  return ffi::Error::Success();
}

}  // namespace jspec
