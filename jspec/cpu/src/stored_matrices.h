// A stack of packed matrices, as a handler is given it. `operands_of` in products.py lists the
// parts.
#pragma once

#include "call.h"

namespace jspec {

class StoredMatrices {
 public:
  // Reads the call's next operands, which must hold matrices of these sizes.
  StoredMatrices(Call& call, const char* name, int64_t inputs, int64_t outputs)
      : inputs_(inputs), outputs_(outputs) {
    try {
      words_ = call.unchecked<U32, 4>("words");
      lower_words_ = call.unchecked<U32, 4>("lower_words");
      scales_ = call.unchecked<BF16, 4>("scales");
      wide_scales_ = call.unchecked<F32, 4>("wide_scales");
      zeros_ = call.unchecked<BF16, 4>("zeros");
      format_ = Format(call.integer("format"));
      group_ = call.integer("group");
      rounds_inputs_ = call.integer("rounds_inputs") != 0;
      check();
    } catch (const Refusal& refusal) {
      refuse("in ", name, ", ", refusal.what());
    }
  }

  int64_t count() const { return words_.shape[0]; }

  // A product of no rows with one of them, for the caller to fill in.
  Product product(int64_t index) const {
    const int64_t first_word = index * panels() * depth() * kPanel;
    const int64_t first_group = index * panels() * groups() * kPanel;
    Product product{};
    product.inputs = inputs_, product.outputs = outputs_, product.format = format_;
    product.scale = 1;
    product.words = words_.from(first_word);
    if (format_ == Format::kFloat32) product.lower_words = lower_words_.from(first_word);
    product.groups = {groups(), group_, scales_.from(first_group), wide_scales_.from(first_group),
                      zeros_.from(first_group)};
    return product;
  }

  Multiply* kernel(const Kernels& kernels, bool in_bfloat16) const {
    if (rounds_inputs_) return kernels.multiply_rounded;
    if (is_quantized()) return kernels.multiply_dequantized;
    const bool is_narrow = in_bfloat16 && format_ == Format::kBfloat16;
    return is_narrow ? kernels.multiply_bfloat16 : kernels.multiply_exact;
  }

 private:
  bool is_quantized() const { return format_ >= Format::kInt8; }
  int64_t panels() const { return ceil_div(outputs_, kPanel); }
  int64_t groups() const { return ceil_div(inputs_, group_); }

  // The words in a row.
  int64_t depth() const {
    return round_up(inputs_, kGroup) / (format_ == Format::kInt4 ? 8 : is_quantized() ? 4 : 2);
  }

  void check() const {
    require_index("format", int32_t(format_), int32_t(Format::kFp8) + 1);
    require(count() > 0, "the stack is empty");
    require(group_ > 0 && group_ % kGroup == 0, "a group has ", group_,
            " inputs, which is no positive multiple of ", kGroup);

    const int64_t by_word[] = {count(), panels(), depth(), kPanel};
    const int64_t by_group[] = {count(), panels(), groups(), kPanel};
    words_.require_shape(by_word);
    if (format_ == Format::kFloat32) lower_words_.require_shape(by_word);
    if (zeros_.data) zeros_.require_shape(by_group);
    if (scales_.data) scales_.require_shape(by_group);
    if (is_quantized() && !scales_.data) wide_scales_.require_shape(by_group);

    if (!rounds_inputs_) return;
    const bool has_integers = format_ == Format::kInt8 || format_ == Format::kInt4;
    require(has_integers, "rounded inputs need weights that are integers");
    require(group_ == kGroup, "rounded inputs need groups of ", kGroup, ", not ", group_);
    require(scales_.data, "rounded inputs need scales in bfloat16");
    require(!zeros_.data, "rounded inputs need weights with no zero points");
  }

  int64_t inputs_, outputs_;
  Array<U32, 4> words_, lower_words_;
  Array<BF16, 4> scales_, zeros_;
  Array<F32, 4> wide_scales_;
  Format format_;
  int64_t group_;
  bool rounds_inputs_;
};

}  // namespace jspec
