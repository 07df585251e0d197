// How a handler talks to XLA's FFI. It reads its operands in order, and states each one's name,
// type and shape, since a kernel trusts them.
#pragma once

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

#include "instruction_sets.h"
#include "xla/ffi/api/ffi.h"

namespace jspec {

namespace ffi = xla::ffi;
using ffi::BF16, ffi::F32, ffi::PRED, ffi::S32, ffi::U32;

// Why a handler won't run its kernel. It becomes the error that Python sees.
struct Refusal : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... cause) {
  std::ostringstream text;
  (text << ... << cause);
  throw Refusal(text.str());
}

template <class... Parts>
void require(bool condition, const Parts&... cause) {
  if (!condition) refuse(cause...);
}

inline void require_index(const char* name, int64_t index, int64_t count) {
  require(index >= 0 && index < count, name, " ", index, " is not among the ", count, " there are");
}

constexpr int64_t kAny = -1;  // in a shape that is asked for

template <class Sizes>
std::string shape_text(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) {
    text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

// An operand or a result.
template <ffi::DataType kType, size_t kRank>
struct Array {
  const char* name;
  ffi::NativeType<kType>* data;  // null if it is empty
  std::array<int64_t, kRank> shape;

  // Null if it is empty.
  ffi::NativeType<kType>* from(int64_t offset) const { return data ? data + offset : nullptr; }

  void require_shape(const int64_t (&wanted)[kRank]) const {
    const auto agree = [](int64_t size, int64_t other) { return other == kAny || size == other; };
    if (!std::equal(shape.begin(), shape.end(), wanted, agree)) {
      refuse("the shape of ", name, " is ", shape_text(shape), ", not ", shape_text(wanted));
    }
  }
};

class Call {
 public:
  Call(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
       ffi::Dictionary attributes)
      : pool_(std::move(pool)), operands_(operands), results_(results), attributes_(attributes) {}

  // The next operand.
  template <ffi::DataType kType, size_t kRank>
  Array<kType, kRank> operand(const char* name, const int64_t (&shape)[kRank]) {
    const auto array = unchecked<kType, kRank>(name);
    array.require_shape(shape);
    return array;
  }

  // The next operand, which is empty if it isn't wanted.
  template <ffi::DataType kType, size_t kRank>
  Array<kType, kRank> optional(const char* name, const int64_t (&shape)[kRank]) {
    const auto array = unchecked<kType, kRank>(name);
    if (array.data) array.require_shape(shape);
    return array;
  }

  // The next operand, of any shape.
  template <ffi::DataType kType, size_t kRank>
  Array<kType, kRank> unchecked(const char* name) {
    return as_array(name, value_of(name, operands_.get<ffi::Buffer<kType, kRank>>(operand_++)));
  }

  // The next operand, a scalar.
  int32_t integer(const char* name) { return *unchecked<S32, 0>(name).data; }

  // The same, brought within 0 and `most`.
  int64_t count(const char* name, int64_t most) {
    return std::clamp<int64_t>(integer(name), 0, most);
  }

  // The next result.
  template <ffi::DataType kType, size_t kRank>
  Array<kType, kRank> result(const char* name, const int64_t (&shape)[kRank]) {
    const auto array =
        as_array(name, *value_of(name, results_.get<ffi::Buffer<kType, kRank>>(result_++)));
    array.require_shape(shape);
    return array;
  }

  template <class T>
  T attribute(const char* name) const {
    return value_of(name, attributes_.get<T>(name));
  }

  const Kernels& kernels() const {
    const int32_t chosen = attribute<int32_t>("instruction_set");
    require_index("instruction set", chosen, instruction_sets().size());
    return instruction_sets()[chosen].kernels;
  }

  // XLA's own.
  Threads threads() {
    return Threads(pool_.num_threads(),
                   [this](std::function<void()> task) { pool_.Schedule(std::move(task)); });
  }

 private:
  template <class T>
  static T value_of(const char* name, const ffi::ErrorOr<T>& found) {
    if (!found.has_value()) refuse(name, ": ", found.error().message());
    return found.value();
  }

  template <ffi::DataType kType, size_t kRank>
  static Array<kType, kRank> as_array(const char* name, const ffi::Buffer<kType, kRank>& buffer) {
    Array<kType, kRank> array{name, buffer.element_count() ? buffer.typed_data() : nullptr, {}};
    std::copy_n(buffer.dimensions().begin(), kRank, array.shape.begin());
    return array;
  }

  ffi::ThreadPool pool_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  size_t operand_ = 0, result_ = 0;  // the next to be read
};

inline ffi::Error handle(const char* name, void (*handler)(Call&), Call call) {
  try {
    handler(call);
  } catch (const Refusal& refusal) {
    return ffi::Error::InvalidArgument(std::string("jspec's ") + name +
                                       " was given operands that don't fit: " + refusal.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jspec's CPU kernels ran out of memory");
  }
  return ffi::Error::Success();
}

}  // namespace jspec

// Exports `void jspec::name(Call&)` as `jspec_name`, which library.py registers.
#define JSPEC_EXPORT_HANDLER(name)                                                            \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* jspec_##name(              \
      XLA_FFI_CallFrame*);                                                                    \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                              \
      jspec_##name,                                                                           \
      [](auto... parts) { return jspec::handle(#name, jspec::name, {std::move(parts)...}); }, \
      xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs())
