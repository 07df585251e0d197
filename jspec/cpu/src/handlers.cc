// The handlers of attention and its cache.
#include "handlers.h"

#include "sights.h"

namespace jspec {
namespace {

// Whether `table` has that many rows, and names only pages of `cache`.
bool is_table_of(const Ints<2>& table, int64_t rows, const Floats<4>& cache) {
  const auto is_inside = [&](int32_t page) { return page >= 0 && page < cache.dimensions()[0]; };
  const int32_t* pages = table.typed_data();
  return table.dimensions()[0] == rows &&
         std::all_of(pages, pages + table.element_count(), is_inside);
}

PageTable table_of(const Ints<2>& pages, const Floats<4>& cache) {
  return {pages.dimensions()[1], cache.dimensions()[2], pages.typed_data()};
}

ffi::Error split_heads(ffi::ThreadPool pool, Floats<5> qkv, Floats<1> query_norm,
                       Floats<1> key_norm, Floats<3> cos, Floats<3> sin, Ints<0> live,
                       Result<4> queries, Result<4> keys, Result<4> values, int32_t instruction_set,
                       float epsilon, float offset) {
  const auto shape = qkv.dimensions();
  const int64_t batch = shape[0], tokens = shape[1], heads = shape[2], size = shape[4];
  const int64_t group = shape[3] - 2, angles = cos.dimensions()[2];
  if (!(group >= 0 && 2 * angles <= size && has_shape(cos, {batch, tokens, angles}) &&
        has_shape(sin, {batch, tokens, angles}) && is_empty_or(query_norm, {size}) &&
        is_empty_or(key_norm, {size}) &&
        has_shape(*queries, {batch, tokens, heads * group, size}) &&
        has_shape(*keys, {batch, heads, tokens, size}) &&
        has_shape(*values, {batch, heads, tokens, size}))) {
    return refuse("split into heads");
  }
  const HeadSplit split{count_of(live, batch * tokens),
                        tokens,
                        heads,
                        group,
                        size,
                        qkv.typed_data(),
                        {or_null(query_norm), epsilon, offset},
                        {or_null(key_norm), epsilon, offset},
                        angles,
                        cos.typed_data(),
                        sin.typed_data(),
                        queries->typed_data(),
                        keys->typed_data(),
                        values->typed_data()};
  return launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
    kernels.split_heads(split, threads);
  });
}

ffi::Error attend(ffi::ThreadPool pool, Floats<4> queries, Floats<4> keys, Floats<4> values,
                  Floats<4> cached_keys, Floats<4> cached_values, Ints<2> table, Ints<1> lengths,
                  Ints<2> first_slots, ffi::Buffer<ffi::PRED, 3> visible, Result<4> output,
                  int32_t instruction_set, float scale, float cap) {
  const auto shape = queries.dimensions();
  const int64_t batch = shape[0], tokens = shape[1], size = shape[3];
  const int64_t heads = keys.dimensions()[1], new_keys = keys.dimensions()[2];
  const int64_t pages = cached_keys.dimensions()[0], page_size = cached_keys.dimensions()[2];
  const int64_t columns = visible.dimensions()[2];
  if (!(heads > 0 && shape[2] % heads == 0 && columns >= new_keys &&
        is_table_of(table, batch, cached_keys) && has_shape(keys, {batch, heads, new_keys, size}) &&
        has_shape(values, {batch, heads, new_keys, size}) &&
        has_shape(cached_keys, {pages, heads, page_size, size}) &&
        has_shape(cached_values, {pages, heads, page_size, size}) && has_shape(lengths, {batch}) &&
        has_shape(first_slots, {batch, tokens}) && has_shape(visible, {batch, tokens, columns}) &&
        has_shape(*output, {batch, tokens, shape[2], size}))) {
    return refuse("attention");
  }
  const PageTable slots = table_of(table, cached_keys);
  const TreeMasks masks{batch,
                        tokens,
                        columns - new_keys,
                        new_keys,
                        lengths.typed_data(),
                        first_slots.typed_data(),
                        visible.typed_data()};
  return launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
    const Sights sights(masks, slots.capacity());
    kernels.attend(
        {heads, shape[2] / heads, size, slots, sights.data(), sights.size(), queries.typed_data(),
         cached_keys.typed_data(), cached_values.typed_data(), new_keys, keys.typed_data(),
         values.typed_data(), scale, cap, output->typed_data()},
        threads);
  });
}

ffi::Error attend_packed(ffi::ThreadPool pool, Floats<3> queries, Floats<4> keys, Floats<4> values,
                         Ints<2> table, Ints<1> rows, Ints<1> positions, Ints<2> recent,
                         Result<3> output, int32_t instruction_set, float scale, int64_t window,
                         float cap) {
  const auto shape = queries.dimensions();
  const int64_t tokens = shape[0], size = shape[2], recent_count = recent.dimensions()[1];
  const int64_t pages = keys.dimensions()[0], heads = keys.dimensions()[1];
  const PageTable slots = table_of(table, keys);
  if (!(heads > 0 && shape[1] % heads == 0 &&
        has_shape(keys, {pages, heads, slots.page_size, size}) &&
        has_shape(values, {pages, heads, slots.page_size, size}) && has_shape(rows, {tokens}) &&
        has_shape(positions, {tokens}) && has_shape(recent, {tokens, recent_count}) &&
        has_shape(*output, {tokens, shape[1], size}))) {
    return refuse("attention");
  }
  const Reach reach{
      tokens, recent_count, rows.typed_data(), positions.typed_data(), recent.typed_data(), window};
  bool fits = true;
  const ffi::Error error =
      launch(pool, instruction_set, [&](const Kernels& kernels, const Threads& threads) {
        const Sights sights(reach);
        fits = sights.lie_within(slots, table.dimensions()[0], pages);
        if (!fits) return;
        kernels.attend({heads, shape[1] / heads, size, slots, sights.data(), sights.size(),
                        queries.typed_data(), keys.typed_data(), values.typed_data(), 0, nullptr,
                        nullptr, scale, cap, output->typed_data()},
                       threads);
      });
  return fits ? error : refuse("attention");
}

// One slot's vector for each head.
struct HeadVectors {
  float* data;
  int64_t stride;
};

// A slot of a row. Its data is null if it is outside the table or the cache.
HeadVectors find_slot(const Floats<4>& cache, const Ints<2>& pages, int64_t row, int64_t slot) {
  const PageTable table = table_of(pages, cache);
  const auto shape = cache.dimensions();
  if (row < 0 || row >= pages.dimensions()[0] || slot < 0 || slot >= table.capacity()) return {};
  if (const int32_t page = table[row][slot / table.page_size]; page < 0 || page >= shape[0])
    return {};
  return {cache.typed_data() + table.place(row, slot, 0, shape[1]) * shape[3], shape[2] * shape[3]};
}

// Copies `source(m)` to each of `slots` that isn't negative, in order. The result is the cache's
// buffer.
template <class Source>
ffi::Error fill_slots(const Floats<4>& cache, const Ints<2>& table, const Ints<1>& rows,
                      const Ints<1>& slots, const Floats<4>& result, const Source& source) {
  const int64_t count = slots.dimensions()[0], heads = cache.dimensions()[1],
                size = cache.dimensions()[3];
  if (!has_shape(rows, {count}) || result.typed_data() != cache.typed_data())
    return refuse("cache write");
  for (int64_t m = 0; m < count; ++m) {
    if (slots.typed_data()[m] < 0) continue;
    const HeadVectors from = source(m);
    const HeadVectors to = find_slot(cache, table, rows.typed_data()[m], slots.typed_data()[m]);
    if (!from.data || !to.data) return refuse("cache write");
    for (int64_t head = 0; head < heads; ++head) {
      std::memmove(to.data + head * to.stride, from.data + head * from.stride,
                   size * sizeof(float));
    }
  }
  return ffi::Error::Success();
}

ffi::Error write_slots(Floats<4> cache, Ints<2> table, Ints<1> rows, Ints<1> slots,
                       Floats<3> values, Result<4> written) {
  const int64_t heads = cache.dimensions()[1], size = cache.dimensions()[3];
  if (!has_shape(values, {slots.dimensions()[0], heads, size})) return refuse("cache write");
  return fill_slots(cache, table, rows, slots, *written, [&](int64_t m) {
    return HeadVectors{values.typed_data() + m * heads * size, size};
  });
}

// A row's targets ascend, and none lies after its source, so no copy spoils a later one's source.
ffi::Error move_slots(Floats<4> cache, Ints<2> table, Ints<1> rows, Ints<1> sources,
                      Ints<1> targets, Result<4> moved) {
  if (!has_shape(sources, {targets.dimensions()[0]})) return refuse("cache write");
  return fill_slots(cache, table, rows, targets, *moved, [&](int64_t m) {
    return find_slot(cache, table, rows.typed_data()[m], sources.typed_data()[m]);
  });
}

// Copies each row's first `lengths` of `nodes` from `values` to the slots from `start` on. With no
// values, node n is the cache's own slot start + n. The result is the cache's buffer.
ffi::Error write_path(Floats<4> cache, Ints<2> pages, Floats<4> values, Ints<1> start,
                      Ints<2> nodes, Ints<1> lengths, Result<4> written) {
  const int64_t batch = start.dimensions()[0], heads = cache.dimensions()[1];
  const int64_t size = cache.dimensions()[3];
  const int64_t tokens = values.dimensions()[2], depth = nodes.dimensions()[1];
  if (!(has_shape(values, {batch, heads, tokens, size}) && is_table_of(pages, batch, cache) &&
        has_shape(nodes, {batch, depth}) && has_shape(lengths, {batch}) &&
        written->typed_data() == cache.typed_data())) {
    return refuse("cache write");
  }
  const PageTable table = table_of(pages, cache);
  const int64_t capacity = table.capacity();
  for (int64_t lane = 0; lane < batch * heads; ++lane) {
    const int64_t row = lane / heads, first = start.typed_data()[row];
    const int64_t count = std::min<int64_t>({lengths.typed_data()[row], depth, capacity - first});
    const auto slot = [&](int64_t position) {
      return written->typed_data() + table.place(row, position, lane % heads, heads) * size;
    };
    for (int64_t i = std::max<int64_t>(-first, 0); i < count; ++i) {
      const int64_t node = nodes.typed_data()[row * depth + i];
      const float* from =
          tokens ? values.typed_data() +
                       (lane * tokens + std::clamp<int64_t>(node, 0, tokens - 1)) * size
                 : slot(std::clamp<int64_t>(first + node, 0, capacity - 1));
      std::memmove(slot(first + i), from, size * sizeof(float));
    }
  }
  return ffi::Error::Success();
}

// Leaves its result as XLA allocated it.
ffi::Error allocate(ffi::Result<ffi::Buffer<ffi::F32>>, int32_t) { return ffi::Error::Success(); }

}  // namespace
}  // namespace jspec

using jspec::Floats, jspec::Ints;
namespace ffi = xla::ffi;

#pragma GCC visibility push(default)

// The name of each instruction set that this CPU can run, slowest first, and then null.
extern "C" const char* jspec_instruction_set(uint32_t index) {
  const auto& sets = jspec::instruction_sets();
  return index < sets.size() ? sets[index].name : nullptr;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_split_heads, jspec::split_heads,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats<5>>()
                                  .Arg<Floats<1>>()
                                  .Arg<Floats<1>>()
                                  .Arg<Floats<3>>()
                                  .Arg<Floats<3>>()
                                  .Arg<Ints<0>>()
                                  .Ret<Floats<4>>()
                                  .Ret<Floats<4>>()
                                  .Ret<Floats<4>>()
                                  .Attr<int32_t>("instruction_set")
                                  .Attr<float>("epsilon")
                                  .Attr<float>("offset"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_attend, jspec::attend,
                              (ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .Arg<Floats<4>>()
                                   .Arg<Floats<4>>()
                                   .Arg<Floats<4>>()
                                   .Arg<Floats<4>>()
                                   .Arg<Floats<4>>()
                                   .Arg<Ints<2>>()
                                   .Arg<Ints<1>>()
                                   .Arg<Ints<2>>()
                                   .Arg<ffi::Buffer<ffi::PRED, 3>>()
                                   .Ret<Floats<4>>()
                                   .Attr<int32_t>("instruction_set")
                                   .Attr<float>("scale")
                                   .Attr<float>("cap")));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_attend_packed, jspec::attend_packed,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats<3>>()
                                  .Arg<Floats<4>>()
                                  .Arg<Floats<4>>()
                                  .Arg<Ints<2>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Ints<2>>()
                                  .Ret<Floats<3>>()
                                  .Attr<int32_t>("instruction_set")
                                  .Attr<float>("scale")
                                  .Attr<int64_t>("window")
                                  .Attr<float>("cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_write_slots, jspec::write_slots,
                              ffi::Ffi::Bind()
                                  .Arg<Floats<4>>()
                                  .Arg<Ints<2>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Floats<3>>()
                                  .Ret<Floats<4>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_move_slots, jspec::move_slots,
                              ffi::Ffi::Bind()
                                  .Arg<Floats<4>>()
                                  .Arg<Ints<2>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Ints<1>>()
                                  .Ret<Floats<4>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jspec_write_path, jspec::write_path,
                              ffi::Ffi::Bind()
                                  .Arg<Floats<4>>()
                                  .Arg<Ints<2>>()
                                  .Arg<Floats<4>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Ints<2>>()
                                  .Arg<Ints<1>>()
                                  .Ret<Floats<4>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jspec_allocate, jspec::allocate,
    ffi::Ffi::Bind().Ret<ffi::Buffer<ffi::F32>>().Attr<int32_t>("instruction_set"));

#pragma GCC visibility pop
