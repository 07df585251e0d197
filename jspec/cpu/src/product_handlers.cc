// The handlers of products: with one matrix, and with each token's own experts or adapter.
#include "stored_matrices.h"

namespace jspec {

// The small steps before and after a product, as in `Product`.
struct Steps {
  float epsilon, offset;
  bool in_bfloat16;
  int32_t gate;
  float scale;
};

}  // namespace jspec

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jspec::Steps, xla::ffi::StructMember<float>("epsilon"),
                                      xla::ffi::StructMember<float>("offset"),
                                      xla::ffi::StructMember<bool>("in_bfloat16"),
                                      xla::ffi::StructMember<int32_t>("gate"),
                                      xla::ffi::StructMember<float>("scale"));

namespace jspec {
namespace {

ffi::Error multiply(ffi::ThreadPool pool, Floats<2> x, Floats<1> norm, Ints<0> live,
                    Floats<2> residual, Floats<2> bias, Ints<0> index, ffi::RemainingArgs matrices,
                    Result<2> y, int32_t instruction_set, Steps steps) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], width = y->dimensions()[1];
  const int64_t outputs = steps.gate ? 2 * width : width;
  const auto stack = StoredMatrices::from(matrices, 0, inputs, outputs);
  if (!stack) return refuse("product", "its matrix");
  if (!is_empty_or(norm, {inputs})) return refuse("product", "its norm");
  const bool is_bias_shared = is_empty_or(bias, {1, outputs});
  if (!(is_bias_shared || has_shape(bias, {rows, outputs}))) return refuse("product", "its bias");
  if (!is_empty_or(residual, {rows, width})) return refuse("product", "its residual");
  if (!has_shape(*y, {rows, width})) return refuse("product", "its result");

  Product product = stack->product(count_of(index, stack->count() - 1));
  product.rows = count_of(live, rows), product.x = x.typed_data(), product.y = y->typed_data();
  product.norm = {or_null(norm), steps.epsilon, steps.offset};
  product.in_bfloat16 = steps.in_bfloat16, product.gate = Gate(steps.gate);
  product.bias = or_null(bias), product.bias_stride = is_bias_shared ? 0 : outputs;
  product.scale = steps.scale, product.residual = or_null(residual);
  return launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
    stack->kernel(kernels, steps.in_bfloat16)(product, threads);
  });
}

// The tokens' choices of experts, sorted by expert. One outside the stack is no choice.
struct SortedChoices {
  std::vector<int64_t> starts;   // [experts + 1] where each expert's begin
  std::vector<int64_t> choices;  // indices into the chosen
  std::vector<int64_t> places;   // the inverse, with -1 for no choice
  std::vector<int64_t> busy;     // the experts that were chosen

  SortedChoices(const int32_t* chosen, int64_t count, int64_t experts)
      : starts(experts + 1), places(count, -1) {
    for (int64_t i = 0; i < count; ++i) {
      if (chosen[i] >= 0 && chosen[i] < experts) ++starts[chosen[i] + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    choices.resize(starts.back());
    std::vector<int64_t> next = starts;
    for (int64_t i = 0; i < count; ++i) {
      if (chosen[i] >= 0 && chosen[i] < experts) choices[places[i] = next[chosen[i]]++] = i;
    }
    for (int64_t expert = 0; expert < experts; ++expert) {
      if (starts[expert + 1] > starts[expert]) busy.push_back(expert);
    }
  }
};

// With this many busy experts for each thread, a thread takes whole ones and waits for no other.
constexpr int64_t kExpertsPerThread = 4;

// y = residual + the sum of gates * down(gate(up(norm(x)))), in the order of a token's choices.
ffi::Error mix_experts(ffi::ThreadPool pool, Floats<2> x, Floats<1> norm, Ints<0> live,
                       Floats<2> residual, Ints<2> chosen, Floats<2> gates,
                       ffi::RemainingArgs matrices, Result<2> y, int32_t instruction_set,
                       Steps steps, int64_t expert_size) {
  const int64_t rows = x.dimensions()[0], width = x.dimensions()[1], each = chosen.dimensions()[1];
  const auto up = StoredMatrices::from(matrices, 0, width, 2 * expert_size);
  const auto down = StoredMatrices::from(matrices, 1, expert_size, width);
  if (!(up && down && up->count() == down->count() && steps.gate)) {
    return refuse("mixture", "its experts");
  }
  if (!is_empty_or(norm, {width})) return refuse("mixture", "its norm");
  if (!(has_shape(chosen, {rows, each}) && has_shape(gates, {rows, each}))) {
    return refuse("mixture", "its routes");
  }
  if (!is_empty_or(residual, {rows, width})) return refuse("mixture", "its residual");
  if (!has_shape(*y, {rows, width})) return refuse("mixture", "its result");

  return launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
    const int64_t tokens = count_of(live, rows);
    const SortedChoices sorted(chosen.typed_data(), tokens * each, up->count());
    const int64_t count = sorted.choices.size(), busy = sorted.busy.size();
    // A choice's row holds its input, and then its output.
    float* const sorted_rows = scratch<float, SortedChoices>(count * (width + expert_size));
    float* const hidden = sorted_rows + count * width;

    const auto run_expert = [&](int64_t expert, const Threads& crew) {
      const int64_t start = sorted.starts[expert], end = sorted.starts[expert + 1];
      for (int64_t place = start; place < end; ++place) {
        const float* token = x.typed_data() + sorted.choices[place] / each * width;
        std::copy_n(token, width, sorted_rows + place * width);
      }
      Product first = up->product(expert), second = down->product(expert);
      first.rows = second.rows = end - start;
      first.in_bfloat16 = second.in_bfloat16 = steps.in_bfloat16;
      first.norm = {or_null(norm), steps.epsilon, steps.offset}, first.gate = Gate(steps.gate);
      first.x = second.y = sorted_rows + start * width;
      second.x = first.y = hidden + start * expert_size;
      up->kernel(kernels, steps.in_bfloat16)(first, crew);
      down->kernel(kernels, steps.in_bfloat16)(second, crew);
    };
    const int64_t work = 3 * count * width * expert_size;
    if (busy >= kExpertsPerThread * threads.worth(work)) {
      threads.for_each(busy, work,
                       [&](int64_t i) { run_expert(sorted.busy[i], Threads::alone()); });
    } else {
      for (const int64_t expert : sorted.busy) run_expert(expert, threads);
    }

    threads.for_each(tokens, count * width, [&](int64_t token) {
      float* const total = y->typed_data() + token * width;
      std::fill_n(total, width, 0.0f);
      for (int64_t i = token * each; i < (token + 1) * each; ++i) {
        if (sorted.places[i] < 0) continue;
        kernels.add_scaled(total, sorted_rows + sorted.places[i] * width, gates.typed_data()[i],
                           width);
      }
      if (or_null(residual)) kernels.add_scaled(total, or_null(residual, token * width), 1, width);
    });
  });
}

ffi::Error add_low_rank(ffi::ThreadPool pool, Floats<2> x, Floats<1> norm, Ints<0> live,
                        Floats<2> bias, Ints<1> slots, Floats<4> downs, Floats<3> ups,
                        Ints<2> ranks, Ints<1> shares, Result<2> y, int32_t instruction_set,
                        Steps steps) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], outputs = y->dimensions()[1];
  const int64_t count = downs.dimensions()[0], parts = downs.dimensions()[1];
  const int64_t rank = downs.dimensions()[2];
  const int32_t* share = shares.typed_data();
  if (!(parts > 0 && has_shape(downs, {count, parts, rank, inputs}) &&
        has_shape(ups, {count, rank, outputs}) && has_shape(ranks, {count, parts}) &&
        has_shape(shares, {parts}) && *std::min_element(share, share + parts) > 0 &&
        outputs % std::accumulate(share, share + parts, int64_t{0}) == 0)) {
    return refuse("adapters", "their factors");
  }
  if (!has_shape(slots, {rows})) return refuse("adapters", "their slots");
  if (!is_empty_or(norm, {inputs})) return refuse("adapters", "their norm");
  if (!is_empty_or(bias, {1, outputs})) return refuse("adapters", "their bias");
  if (!has_shape(*y, {rows, outputs})) return refuse("adapters", "their result");

  const LowRank low_rank{count_of(live, rows),
                         inputs,
                         outputs,
                         count,
                         parts,
                         rank,
                         x.typed_data(),
                         {or_null(norm), steps.epsilon, steps.offset},
                         slots.typed_data(),
                         downs.typed_data(),
                         ups.typed_data(),
                         ranks.typed_data(),
                         share,
                         or_null(bias),
                         y->typed_data()};
  return launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
    kernels.add_low_rank(low_rank, threads);
  });
}

// What they all take first.
auto with_rows() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Floats<2>>()
      .Arg<Floats<1>>()
      .Arg<Ints<0>>()
      .Arg<Floats<2>>();
}

}  // namespace
}  // namespace jspec

using jspec::Floats, jspec::Ints;

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_multiply, jspec::multiply,
                              jspec::with_rows()
                                  .Arg<Floats<2>>()
                                  .Arg<Ints<0>>()
                                  .RemainingArgs()
                                  .Ret<Floats<2>>()
                                  .Attr<int32_t>("instruction_set")
                                  .Attr<jspec::Steps>("steps"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_mix_experts, jspec::mix_experts,
                              jspec::with_rows()
                                  .Arg<Ints<2>>()
                                  .Arg<Floats<2>>()
                                  .RemainingArgs()
                                  .Ret<Floats<2>>()
                                  .Attr<int32_t>("instruction_set")
                                  .Attr<jspec::Steps>("steps")
                                  .Attr<int64_t>("expert_size"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_add_low_rank, jspec::add_low_rank,
                              jspec::with_rows()
                                  .Arg<Ints<1>>()
                                  .Arg<Floats<4>>()
                                  .Arg<Floats<3>>()
                                  .Arg<Ints<2>>()
                                  .Arg<Ints<1>>()
                                  .Ret<Floats<2>>()
                                  .Attr<int32_t>("instruction_set")
                                  .Attr<jspec::Steps>("steps"));

#pragma GCC visibility pop
