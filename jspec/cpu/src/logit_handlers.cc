// The handlers of the kernels that read rows of logits.
#include "handlers.h"

namespace jspec {
namespace {

using Keys = ffi::Buffer<ffi::U32, 2>;
using Tokens = ffi::Result<Ints<2>>;

constexpr int64_t kWorkPerToken = 16;  // in multiplications

// The rows `logits[b, nodes[b, r]]`, numbered as the entries of `nodes` are.
struct ChosenRows {
  Floats<3> logits;
  Ints<2> nodes;

  int64_t batch() const { return nodes.dimensions()[0]; }
  int64_t width() const { return nodes.dimensions()[1]; }
  int64_t size() const { return logits.dimensions()[2]; }

  template <class... Buffers>
  bool fit(const Buffers&... for_each_node) const {
    return logits.dimensions()[0] == batch() && logits.dimensions()[1] > 0 && size() > 0 &&
           (has_shape(for_each_node, {batch(), width()}) && ...);
  }

  // Calls `visit(kernels, index, row of logits)` for each.
  template <class Visit>
  ffi::Error for_each(ffi::ThreadPool& pool, int32_t instruction_set, const Visit& visit) const {
    const int64_t count = nodes.element_count(), stored = logits.dimensions()[1];
    return launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
      threads.for_each(count, kWorkPerToken * count * size(), [&](int64_t i) {
        const int64_t node = std::clamp<int64_t>(nodes.typed_data()[i], 0, stored - 1);
        visit(kernels, i, logits.typed_data() + (i / width() * stored + node) * size());
      });
    });
  }
};

struct Samplings {
  Floats<1> temperature;
  Ints<1> top_k;
  Floats<1> top_p, min_p;

  bool fit(int64_t batch) const {
    return has_shape(temperature, {batch}) && has_shape(top_k, {batch}) &&
           has_shape(top_p, {batch}) && has_shape(min_p, {batch});
  }
  Sampling operator[](int64_t row) const {
    return {temperature.typed_data()[row], top_k.typed_data()[row], top_p.typed_data()[row],
            min_p.typed_data()[row]};
  }
};

// Of entry `index` of `positions`, which is [B, R].
Noise noise_at(const Keys& keys, const Ints<2>& positions, int64_t index) {
  const uint32_t* key = keys.typed_data() + index / positions.dimensions()[1] * 2;
  return {key[0], key[1], uint32_t(positions.typed_data()[index])};
}

void put(const Normalizer& raw, int64_t index, Result<2>& peaks, Result<2>& log_totals) {
  peaks->typed_data()[index] = raw.peak;
  log_totals->typed_data()[index] = raw.log_total;
}

ffi::Error normalize(ffi::ThreadPool pool, Floats<3> logits, Ints<2> nodes, Result<2> peaks,
                     Result<2> log_totals, int32_t instruction_set) {
  const ChosenRows rows{logits, nodes};
  if (!rows.fit(*peaks, *log_totals)) return refuse("log-sum-exp");
  return rows.for_each(pool, instruction_set,
                       [&](const Kernels& kernels, int64_t i, const float* row) {
                         put(kernels.normalize(row, rows.size()), i, peaks, log_totals);
                       });
}

ffi::Error softmax(ffi::ThreadPool pool, Floats<3> logits, Ints<2> nodes, Floats<1> temperature,
                   Ints<1> top_k, Floats<1> top_p, Floats<1> min_p, Result<2> peaks,
                   Result<2> log_totals, Result<2> floors, Result<2> kept_log_totals, Tokens only,
                   int32_t instruction_set) {
  const ChosenRows rows{logits, nodes};
  const Samplings samplings{temperature, top_k, top_p, min_p};
  if (!(rows.fit(*peaks, *log_totals, *floors, *kept_log_totals, *only) &&
        samplings.fit(rows.batch()))) {
    return refuse("softmax");
  }
  return rows.for_each(
      pool, instruction_set, [&](const Kernels& kernels, int64_t i, const float* row) {
        const Softmax found = kernels.softmax(row, rows.size(), samplings[i / rows.width()]);
        put(found.raw, i, peaks, log_totals);
        floors->typed_data()[i] = found.floor;
        kept_log_totals->typed_data()[i] = found.log_total;
        only->typed_data()[i] = found.only;
      });
}

ffi::Error pick(ffi::ThreadPool pool, Floats<3> logits, Ints<2> nodes, Floats<1> temperature,
                Ints<1> top_k, Floats<1> top_p, Floats<1> min_p, Keys keys, Ints<2> positions,
                Result<2> peaks, Result<2> log_totals, Tokens tokens, int32_t instruction_set) {
  const ChosenRows rows{logits, nodes};
  const Samplings samplings{temperature, top_k, top_p, min_p};
  if (!(rows.fit(positions, *peaks, *log_totals, *tokens) && samplings.fit(rows.batch()) &&
        has_shape(keys, {rows.batch(), 2}))) {
    return refuse("sampler");
  }
  return rows.for_each(
      pool, instruction_set, [&](const Kernels& kernels, int64_t i, const float* row) {
        const Pick found = kernels.pick(row, rows.size(), samplings[i / rows.width()],
                                        noise_at(keys, positions, i));
        put(found.raw, i, peaks, log_totals);
        tokens->typed_data()[i] = found.token;
      });
}

ffi::Error top_tokens(ffi::ThreadPool pool, Floats<2> logits, Result<2> best, Tokens tokens,
                      int32_t instruction_set) {
  const int64_t rows = logits.dimensions()[0], size = logits.dimensions()[1];
  const int64_t count = best->dimensions()[1];
  if (!(count <= size && has_shape(*best, {rows, count}) && has_shape(*tokens, {rows, count}))) {
    return refuse("top-k");
  }
  return launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
    threads.for_each(rows, rows * size, [&](int64_t row) {
      kernels.top_tokens(logits.typed_data() + row * size, size, count,
                         best->typed_data() + row * count, tokens->typed_data() + row * count);
    });
  });
}

ffi::Error gumbel(ffi::ThreadPool pool, Keys keys, Ints<2> positions, Ints<1> tokens,
                  Result<3> noise, int32_t instruction_set) {
  const int64_t batch = positions.dimensions()[0], width = positions.dimensions()[1];
  const int64_t count = tokens.dimensions()[0];
  if (!(has_shape(keys, {batch, 2}) && has_shape(*noise, {batch, width, count})))
    return refuse("noise");
  return launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
    threads.for_each(batch * width, kWorkPerToken * noise->element_count(), [&](int64_t i) {
      kernels.fill_with_noise(noise_at(keys, positions, i), tokens.typed_data(), count,
                              noise->typed_data() + i * count);
    });
  });
}

auto bind_rows() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Floats<3>>().Arg<Ints<2>>(); }

auto bind_rows_and_samplings() {
  return bind_rows().Arg<Floats<1>>().Arg<Ints<1>>().Arg<Floats<1>>().Arg<Floats<1>>();
}

}  // namespace
}  // namespace jspec

using jspec::Floats, jspec::Ints, jspec::Keys;
namespace ffi = xla::ffi;

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jspec_normalize, jspec::normalize,
    jspec::bind_rows().Ret<Floats<2>>().Ret<Floats<2>>().Attr<int32_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_softmax, jspec::softmax,
                              jspec::bind_rows_and_samplings()
                                  .Ret<Floats<2>>()
                                  .Ret<Floats<2>>()
                                  .Ret<Floats<2>>()
                                  .Ret<Floats<2>>()
                                  .Ret<Ints<2>>()
                                  .Attr<int32_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_pick, jspec::pick,
                              jspec::bind_rows_and_samplings()
                                  .Arg<Keys>()
                                  .Arg<Ints<2>>()
                                  .Ret<Floats<2>>()
                                  .Ret<Floats<2>>()
                                  .Ret<Ints<2>>()
                                  .Attr<int32_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_top_tokens, jspec::top_tokens,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats<2>>()
                                  .Ret<Floats<2>>()
                                  .Ret<Ints<2>>()
                                  .Attr<int32_t>("instruction_set"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_gumbel, jspec::gumbel,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Keys>()
                                  .Arg<Ints<2>>()
                                  .Arg<Ints<1>>()
                                  .Ret<Floats<3>>()
                                  .Attr<int32_t>("instruction_set"));

#pragma GCC visibility pop
