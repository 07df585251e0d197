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

// What every handler here reads first.
struct Inputs {
  Steps steps;
  Gate gate;
  int64_t rows, width;
  const float* x;
  RmsNorm norm;
  int64_t live;  // the leading rows that are computed

  explicit Inputs(Call& call) : steps(call.attribute<Steps>("steps")), gate(Gate(steps.gate)) {
    require_index("gate", steps.gate, int32_t(Gate::kTanhGelu) + 1);
    const auto given = call.unchecked<F32, 2>("x");
    rows = given.shape[0], width = given.shape[1], x = given.data;
    norm = {call.optional<F32>("norm", {width}).data, steps.epsilon, steps.offset};
    live = call.count("live", rows);
  }
};

void multiply(Call& call) {
  const Inputs in(call);
  const auto y = call.result<F32>("y", {in.rows, kAny});
  const int64_t width = y.shape[1], outputs = in.gate == Gate::kNone ? width : 2 * width;
  const auto residual = call.optional<F32>("residual", {in.rows, width});
  const auto bias = call.optional<F32>("bias", {kAny, outputs});
  const bool is_bias_shared = !bias.data || bias.shape[0] == 1;
  if (!is_bias_shared) bias.require_shape({in.rows, outputs});
  const int64_t index = call.integer("index");
  const StoredMatrices stack(call, "the matrix", in.width, outputs);

  Product product = stack.product(std::clamp<int64_t>(index, 0, stack.count() - 1));
  product.rows = in.live, product.x = in.x, product.norm = in.norm;
  product.in_bfloat16 = in.steps.in_bfloat16, product.gate = in.gate;
  product.bias = bias.data, product.bias_stride = is_bias_shared ? 0 : outputs;
  product.scale = in.steps.scale, product.residual = residual.data, product.y = y.data;
  stack.kernel(call.kernels(), product.in_bfloat16)(product, call.threads());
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
void mix_experts(Call& call) {
  const Inputs in(call);
  require(in.gate != Gate::kNone, "experts need a gate");
  const int64_t width = in.width, expert_size = call.attribute<int64_t>("expert_size");
  const auto residual = call.optional<F32>("residual", {in.rows, width});
  const auto chosen = call.operand<S32>("chosen", {in.rows, kAny});
  const int64_t each = chosen.shape[1];
  const float* gates = call.operand<F32>("gates", {in.rows, each}).data;
  const StoredMatrices up(call, "the up matrices", width, 2 * expert_size);
  const StoredMatrices down(call, "the down matrices", expert_size, width);
  require(up.count() == down.count(), "there are ", up.count(), " up matrices and ", down.count(),
          " down matrices");
  float* const y = call.result<F32>("y", {in.rows, width}).data;

  const Kernels& kernels = call.kernels();
  const Threads threads = call.threads();
  const SortedChoices sorted(chosen.data, in.live * each, up.count());
  const int64_t count = sorted.choices.size(), busy = sorted.busy.size();
  // A choice's row holds its input, and then its output.
  float* const sorted_rows = scratch<float, SortedChoices>(count * (width + expert_size));
  float* const hidden = sorted_rows + count * width;

  const auto run_expert = [&](int64_t expert, const Threads& crew) {
    const int64_t start = sorted.starts[expert], end = sorted.starts[expert + 1];
    for (int64_t place = start; place < end; ++place) {
      const float* token = in.x + sorted.choices[place] / each * width;
      std::copy_n(token, width, sorted_rows + place * width);
    }
    Product first = up.product(expert), second = down.product(expert);
    first.rows = second.rows = end - start;
    first.in_bfloat16 = second.in_bfloat16 = in.steps.in_bfloat16;
    first.norm = in.norm, first.gate = in.gate;
    first.x = second.y = sorted_rows + start * width;
    second.x = first.y = hidden + start * expert_size;
    up.kernel(kernels, first.in_bfloat16)(first, crew);
    down.kernel(kernels, second.in_bfloat16)(second, crew);
  };
  const int64_t work = 3 * count * width * expert_size;
  if (busy >= kExpertsPerThread * threads.worth(work)) {
    threads.for_each(busy, work, [&](int64_t i) { run_expert(sorted.busy[i], Threads::alone()); });
  } else {
    for (const int64_t expert : sorted.busy) run_expert(expert, threads);
  }

  threads.for_each(in.live, count * width, [&](int64_t token) {
    float* const total = y + token * width;
    std::fill_n(total, width, 0.0f);
    for (int64_t i = token * each; i < (token + 1) * each; ++i) {
      if (sorted.places[i] < 0) continue;
      kernels.add_scaled(total, sorted_rows + sorted.places[i] * width, gates[i], width);
    }
    if (residual.data) kernels.add_scaled(total, residual.from(token * width), 1, width);
  });
}

void add_low_rank(Call& call) {
  const Inputs in(call);
  const auto y = call.result<F32>("y", {in.rows, kAny});
  const int64_t outputs = y.shape[1];

  LowRank update{};
  update.rows = in.live, update.inputs = in.width, update.outputs = outputs;
  update.x = in.x, update.norm = in.norm, update.y = y.data;
  update.bias = call.optional<F32>("bias", {1, outputs}).data;
  update.slots = call.operand<S32>("slots", {in.rows}).data;
  const auto downs = call.operand<F32>("downs", {kAny, kAny, kAny, in.width});
  const int64_t count = downs.shape[0], parts = downs.shape[1], rank = downs.shape[2];
  require(parts > 0, "downs has no module");
  update.downs = downs.data, update.slot_count = count, update.parts = parts, update.rank = rank;
  update.ups = call.operand<F32>("ups", {count, rank, outputs}).data;
  update.ranks = call.operand<S32>("ranks", {count, parts}).data;
  update.shares = call.operand<S32>("shares", {parts}).data;

  const int32_t least = *std::min_element(update.shares, update.shares + parts);
  const int64_t group = std::accumulate(update.shares, update.shares + parts, int64_t{0});
  require(least > 0, "a module's share of the outputs is ", least);
  require(outputs % group == 0, outputs, " outputs don't lie in whole groups of ", group);
  call.kernels().add_low_rank(update, call.threads());
}

}  // namespace
}  // namespace jspec

JSPEC_EXPORT_HANDLER(multiply);
JSPEC_EXPORT_HANDLER(mix_experts);
JSPEC_EXPORT_HANDLER(add_low_rank);
