// The handlers of the kernels that read rows of logits.
#include "call.h"

namespace jspec {
namespace {

constexpr int64_t kWorkPerToken = 16;  // in multiplications

// The rows `logits[b, nodes[b, r]]`, numbered as the entries of `nodes` are.
class ChosenRows {
 public:
  explicit ChosenRows(Call& call)
      : call_(call),
        logits_(call.unchecked<F32, 3>("logits")),
        nodes_(call.operand<S32>("nodes", {logits_.shape[0], kAny})) {
    require(logits_.shape[1] > 0, "logits has no node to choose");
    require(size() > 0, "logits has no token");
  }

  int64_t batch() const { return nodes_.shape[0]; }
  int64_t width() const { return nodes_.shape[1]; }
  int64_t size() const { return logits_.shape[2]; }

  // The call's next result, which has an entry for each.
  template <ffi::DataType kType>
  auto* result(const char* name) const {
    return call_.result<kType>(name, {batch(), width()}).data;
  }

  // Calls `visit(kernels, index, row of logits)` for each.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const Kernels& kernels = call_.kernels();
    const int64_t count = batch() * width(), stored = logits_.shape[1];
    call_.threads().for_each(count, kWorkPerToken * count * size(), [&](int64_t i) {
      const int64_t node = std::clamp<int64_t>(nodes_.data[i], 0, stored - 1);
      visit(kernels, i, logits_.data + (i / width() * stored + node) * size());
    });
  }

 private:
  Call& call_;
  Array<F32, 3> logits_;
  Array<S32, 2> nodes_;
};

// Each of these three reads its arrays from the call, in the order of its fields.
struct Samplings {
  const float* temperature;
  const int32_t* top_k;
  const float *top_p, *min_p;

  Samplings(Call& call, int64_t batch)
      : temperature(call.operand<F32>("temperature", {batch}).data),
        top_k(call.operand<S32>("top_k", {batch}).data),
        top_p(call.operand<F32>("top_p", {batch}).data),
        min_p(call.operand<F32>("min_p", {batch}).data) {}

  Sampling operator[](int64_t row) const {
    return {temperature[row], top_k[row], top_p[row], min_p[row]};
  }
};

struct Noises {
  Array<U32, 2> keys;
  Array<S32, 2> positions;

  Noises(Call& call, int64_t batch, int64_t width)
      : keys(call.operand<U32>("keys", {batch, 2})),
        positions(call.operand<S32>("positions", {keys.shape[0], width})) {}

  // Numbered as the entries of `positions` are.
  Noise operator[](int64_t index) const {
    const uint32_t* key = keys.data + index / positions.shape[1] * 2;
    return {key[0], key[1], uint32_t(positions.data[index])};
  }
};

struct Normalizers {
  float *peaks, *log_totals;

  explicit Normalizers(const ChosenRows& rows)
      : peaks(rows.result<F32>("peaks")), log_totals(rows.result<F32>("log_totals")) {}

  void put(int64_t index, const Normalizer& raw) const {
    peaks[index] = raw.peak, log_totals[index] = raw.log_total;
  }
};

void normalize(Call& call) {
  const ChosenRows rows(call);
  const Normalizers normalizers(rows);
  rows.for_each([&](const Kernels& kernels, int64_t i, const float* row) {
    normalizers.put(i, kernels.normalize(row, rows.size()));
  });
}

void softmax(Call& call) {
  const ChosenRows rows(call);
  const Samplings samplings(call, rows.batch());
  const Normalizers normalizers(rows);
  float* const floors = rows.result<F32>("floors");
  float* const kept_log_totals = rows.result<F32>("kept_log_totals");
  int32_t* const only = rows.result<S32>("only");
  rows.for_each([&](const Kernels& kernels, int64_t i, const float* row) {
    const Softmax found = kernels.softmax(row, rows.size(), samplings[i / rows.width()]);
    normalizers.put(i, found.raw);
    floors[i] = found.floor, kept_log_totals[i] = found.log_total, only[i] = found.only;
  });
}

void pick(Call& call) {
  const ChosenRows rows(call);
  const Samplings samplings(call, rows.batch());
  const Noises noises(call, rows.batch(), rows.width());
  const Normalizers normalizers(rows);
  int32_t* const tokens = rows.result<S32>("tokens");
  rows.for_each([&](const Kernels& kernels, int64_t i, const float* row) {
    const Pick found = kernels.pick(row, rows.size(), samplings[i / rows.width()], noises[i]);
    normalizers.put(i, found.raw);
    tokens[i] = found.token;
  });
}

void top_tokens(Call& call) {
  const auto logits = call.unchecked<F32, 2>("logits");
  const int64_t rows = logits.shape[0], size = logits.shape[1];
  const auto best = call.result<F32>("best", {rows, kAny});
  const int64_t count = best.shape[1];
  require(count <= size, count, " tokens are asked of rows of ", size);
  const auto tokens = call.result<S32>("tokens", {rows, count});
  const Kernels& kernels = call.kernels();
  call.threads().for_each(rows, rows * size, [&](int64_t row) {
    kernels.top_tokens(logits.from(row * size), size, count, best.from(row * count),
                       tokens.from(row * count));
  });
}

void gumbel(Call& call) {
  const Noises noises(call, kAny, kAny);
  const int64_t batch = noises.positions.shape[0], width = noises.positions.shape[1];
  const auto tokens = call.unchecked<S32, 1>("tokens");
  const int64_t count = tokens.shape[0];
  const auto noise = call.result<F32>("noise", {batch, width, count});
  const Kernels& kernels = call.kernels();
  call.threads().for_each(batch * width, kWorkPerToken * batch * width * count, [&](int64_t i) {
    kernels.fill_with_noise(noises[i], tokens.data, count, noise.from(i * count));
  });
}

}  // namespace
}  // namespace jspec

JSPEC_EXPORT_HANDLER(normalize);
JSPEC_EXPORT_HANDLER(softmax);
JSPEC_EXPORT_HANDLER(pick);
JSPEC_EXPORT_HANDLER(top_tokens);
JSPEC_EXPORT_HANDLER(gumbel);
