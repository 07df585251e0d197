// A stack of packed matrices, as a handler is given it. `operands_of` in products.py lists the
// parts.
#pragma once

#include <optional>

#include "handlers.h"

namespace jspec {

class StoredMatrices {
 public:
  // The `place`-th among a handler's last operands. Empty unless its matrices have these sizes.
  static std::optional<StoredMatrices> from(const ffi::RemainingArgs& operands, size_t place,
                                            int64_t inputs, int64_t outputs) {
    const size_t first = place * kOperands;
    const auto words = operands.get<Panels>(first), lower_words = operands.get<Panels>(first + 1);
    const auto scales = operands.get<Bfloat16s>(first + 2);
    const auto wide_scales = operands.get<Floats<4>>(first + 3);
    const auto zeros = operands.get<Bfloat16s>(first + 4);
    const auto format = operands.get<Ints<0>>(first + 5), group = operands.get<Ints<0>>(first + 6);
    const auto rounds_inputs = operands.get<Ints<0>>(first + 7);
    if (!(words && lower_words && scales && wide_scales && zeros && format && group &&
          rounds_inputs)) {
      return {};
    }
    const StoredMatrices stack{*words,
                               *lower_words,
                               *scales,
                               *wide_scales,
                               *zeros,
                               Format(*format->typed_data()),
                               *group->typed_data(),
                               *rounds_inputs->typed_data() != 0,
                               inputs,
                               outputs};
    return stack.fits() ? std::optional(stack) : std::nullopt;
  }

  int64_t count() const { return words.dimensions()[0]; }

  // A product of no rows with one of them, for the caller to fill in.
  Product product(int64_t index) const {
    const int64_t first_word = index * panels() * depth() * kPanel;
    const int64_t first_group = index * panels() * groups() * kPanel;
    Product product{};
    product.inputs = inputs, product.outputs = outputs, product.format = format, product.scale = 1;
    product.words = words.typed_data() + first_word;
    if (format == Format::kFloat32) product.lower_words = lower_words.typed_data() + first_word;
    product.groups = {groups(), group, or_null(scales, first_group),
                      or_null(wide_scales, first_group), or_null(zeros, first_group)};
    return product;
  }

  Multiply* kernel(const Kernels& kernels, bool in_bfloat16) const {
    if (rounds_inputs) return kernels.multiply_rounded;
    if (is_quantized()) return kernels.multiply_dequantized;
    const bool is_narrow = in_bfloat16 && format == Format::kBfloat16;
    return is_narrow ? kernels.multiply_bfloat16 : kernels.multiply_exact;
  }

  using Panels = ffi::Buffer<ffi::U32, 4>;
  using Bfloat16s = ffi::Buffer<ffi::BF16, 4>;

  Panels words, lower_words;
  Bfloat16s scales;
  Floats<4> wide_scales;
  Bfloat16s zeros;
  Format format;
  int64_t group;
  bool rounds_inputs;
  int64_t inputs, outputs;

 private:
  static constexpr size_t kOperands = 8;

  bool is_quantized() const { return format >= Format::kInt8; }
  int64_t panels() const { return ceil_div(outputs, kPanel); }
  int64_t groups() const { return ceil_div(inputs, group); }

  // The words in a row.
  int64_t depth() const {
    return round_up(inputs, kGroup) / (format == Format::kInt4 ? 8 : is_quantized() ? 4 : 2);
  }

  bool fits() const {
    if (format < Format::kBfloat16 || format > Format::kFp8) return false;
    if (count() <= 0 || group <= 0 || group % kGroup) return false;
    const std::initializer_list<int64_t> by_word = {count(), panels(), depth(), kPanel};
    const std::initializer_list<int64_t> by_group = {count(), panels(), groups(), kPanel};
    if (!has_shape(words, by_word) || !is_empty_or(zeros, by_group)) return false;
    if (!is_quantized()) {
      return !rounds_inputs && (format != Format::kFloat32 || has_shape(lower_words, by_word));
    }
    const bool can_round =
        format != Format::kFp8 && group == kGroup && or_null(scales) && !or_null(zeros);
    if (rounds_inputs && !can_round) return false;
    return or_null(scales) ? has_shape(scales, by_group) : has_shape(wide_scales, by_group);
  }
};

}  // namespace jspec
