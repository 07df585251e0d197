// The handlers of attention and its cache.
#include "call.h"
#include "sights.h"

namespace jspec {
namespace {

using Cache = Array<F32, 4>;  // [N, H, P, D]

PageTable table_of(const Array<S32, 2>& table, const Cache& cache) {
  return {table.shape[1], cache.shape[2], table.data};
}

// The same, for a table whose every entry must be a page of `cache`.
PageTable full_table_of(const Array<S32, 2>& table, const Cache& cache) {
  for (int64_t i = 0; i < table.shape[0] * table.shape[1]; ++i) {
    require_index("page", table.data[i], cache.shape[0]);
  }
  return table_of(table, cache);
}

// For a table whose unused entries may hold anything.
void require_slots(const Array<S32, 2>& pages, const Cache& cache, int64_t row, int64_t first_slot,
                   int64_t last_slot) {
  const PageTable table = table_of(pages, cache);
  require_index("row", row, pages.shape[0]);
  require_index("slot", first_slot, table.capacity());
  require_index("slot", last_slot, table.capacity());
  for (int64_t i = first_slot / table.page_size; i <= last_slot / table.page_size; ++i) {
    require_index("page", table[row][i], cache.shape[0]);
  }
}

int64_t queries_per_head(int64_t query_heads, int64_t kv_heads) {
  require(kv_heads > 0 && query_heads % kv_heads == 0, query_heads,
          " heads of queries can't be shared evenly among ", kv_heads, " of keys");
  return query_heads / kv_heads;
}

void split_heads(Call& call) {
  const auto qkv = call.unchecked<F32, 5>("qkv");
  const auto [batch, tokens, heads, parts, size] = qkv.shape;
  require(parts >= 2, "qkv needs a key and a value for each head, and has ", parts, " vectors");
  const float epsilon = call.attribute<float>("epsilon"), offset = call.attribute<float>("offset");

  HeadSplit split{};
  split.tokens = tokens, split.kv_heads = heads, split.group = parts - 2, split.size = size;
  split.qkv = qkv.data;
  split.query_norm = {call.optional<F32>("query_norm", {size}).data, epsilon, offset};
  split.key_norm = {call.optional<F32>("key_norm", {size}).data, epsilon, offset};
  const auto cos = call.operand<F32>("cos", {batch, tokens, kAny});
  split.cos = cos.data, split.angles = cos.shape[2];
  require(2 * split.angles <= size, split.angles, " angles are too many for heads of ", size);
  split.sin = call.operand<F32>("sin", {batch, tokens, split.angles}).data;
  split.live = call.count("live", batch * tokens);
  split.queries = call.result<F32>("queries", {batch, tokens, heads * split.group, size}).data;
  split.keys = call.result<F32>("keys", {batch, heads, tokens, size}).data;
  split.values = call.result<F32>("values", {batch, heads, tokens, size}).data;
  call.kernels().split_heads(split, call.threads());
}

void run_attention(Call& call, Attention attention, const Sights& sights) {
  attention.sights = sights.begin(), attention.sight_count = sights.size();
  attention.scale = call.attribute<float>("scale"), attention.cap = call.attribute<float>("cap");
  call.kernels().attend(attention, call.threads());
}

void attend(Call& call) {
  const auto queries = call.unchecked<F32, 4>("queries");
  const auto [batch, tokens, query_heads, size] = queries.shape;
  const auto keys = call.operand<F32>("keys", {batch, kAny, kAny, size});
  const int64_t heads = keys.shape[1], new_keys = keys.shape[2];

  Attention attention{};
  attention.kv_heads = heads, attention.group = queries_per_head(query_heads, heads);
  attention.size = size, attention.new_keys = new_keys;
  attention.queries = queries.data, attention.keys = keys.data;
  attention.values = call.operand<F32>("values", {batch, heads, new_keys, size}).data;
  const Cache cache = call.operand<F32>("cached_keys", {kAny, heads, kAny, size});
  attention.cached_keys = cache.data;
  attention.cached_values =
      call.operand<F32>("cached_values", {cache.shape[0], heads, cache.shape[2], size}).data;
  attention.table = full_table_of(call.operand<S32>("table", {batch, kAny}), cache);
  attention.output = call.result<F32>("output", {batch, tokens, query_heads, size}).data;

  TreeMasks masks{};
  masks.batch = batch, masks.tokens = tokens, masks.new_keys = new_keys;
  masks.lengths = call.operand<S32>("lengths", {batch}).data;
  masks.first_slots = call.operand<S32>("first_slots", {batch, tokens}).data;
  const auto visible = call.operand<PRED>("visible", {batch, tokens, kAny});
  masks.visible = visible.data, masks.earlier = visible.shape[2] - new_keys;
  require(masks.earlier >= 0, "visible has ", visible.shape[2], " columns for ", new_keys, " keys");
  run_attention(call, attention, Sights(masks, attention.table.capacity()));
}

void attend_packed(Call& call) {
  const auto queries = call.unchecked<F32, 3>("queries");
  const auto [tokens, query_heads, size] = queries.shape;
  const Cache keys = call.operand<F32>("keys", {kAny, kAny, kAny, size});
  const int64_t pages = keys.shape[0], heads = keys.shape[1], page_size = keys.shape[2];

  Attention attention{};
  attention.kv_heads = heads, attention.group = queries_per_head(query_heads, heads);
  attention.size = size, attention.queries = queries.data, attention.cached_keys = keys.data;
  attention.cached_values = call.operand<F32>("values", {pages, heads, page_size, size}).data;
  const auto table = call.unchecked<S32, 2>("table");
  attention.table = table_of(table, keys);
  attention.output = call.result<F32>("output", {tokens, query_heads, size}).data;

  Reach reach{};
  reach.tokens = tokens, reach.window = call.attribute<int64_t>("window");
  reach.rows = call.operand<S32>("rows", {tokens}).data;
  reach.positions = call.operand<S32>("positions", {tokens}).data;
  const auto recent = call.operand<S32>("recent", {tokens, kAny});
  reach.recent = recent.data, reach.recent_count = recent.shape[1];

  const Sights sights(reach);
  for (const Sight& sight : sights) {
    require_slots(table, keys, sight.row, sight.first_slot, sight.end_slot - 1);
  }
  run_attention(call, attention, sights);
}

// The first operand of a write, whose buffer is also the result.
Cache read_cache_to_write(Call& call) {
  const Cache cache = call.unchecked<F32, 4>("cache");
  const auto [pages, heads, page_size, size] = cache.shape;
  const Cache written = call.result<F32>("the written cache", {pages, heads, page_size, size});
  require(written.data == cache.data, "the result doesn't share the cache's buffer");
  return cache;
}

// One slot's vector for each head.
struct HeadVectors {
  float* data;
  int64_t stride;
};

// The slots of a cache, by row.
struct Slots {
  Cache cache;
  Array<S32, 2> table;

  HeadVectors at(int64_t row, int64_t slot) const {
    require_slots(table, cache, row, slot, slot);
    const int64_t heads = cache.shape[1], page_size = cache.shape[2], size = cache.shape[3];
    return {cache.from(table_of(table, cache).place(row, slot, 0, heads) * size), page_size * size};
  }

  void write(int64_t row, int64_t slot, HeadVectors from) const {
    const HeadVectors to = at(row, slot);
    for (int64_t head = 0; head < cache.shape[1]; ++head) {
      std::memmove(to.data + head * to.stride, from.data + head * from.stride,
                   cache.shape[3] * sizeof(float));
    }
  }
};

// A negative slot is skipped.
void write_slots(Call& call) {
  const Slots slots{read_cache_to_write(call), call.unchecked<S32, 2>("table")};
  const auto rows = call.unchecked<S32, 1>("rows");
  const int64_t count = rows.shape[0], heads = slots.cache.shape[1], size = slots.cache.shape[3];
  const int32_t* targets = call.operand<S32>("slots", {count}).data;
  const auto values = call.operand<F32>("values", {count, heads, size});
  for (int64_t i = 0; i < count; ++i) {
    if (targets[i] >= 0)
      slots.write(rows.data[i], targets[i], {values.from(i * heads * size), size});
  }
}

// A row's targets ascend, and none lies after its source, so no copy spoils a later one's source.
void move_slots(Call& call) {
  const Slots slots{read_cache_to_write(call), call.unchecked<S32, 2>("table")};
  const auto rows = call.unchecked<S32, 1>("rows");
  const int64_t count = rows.shape[0];
  const int32_t* sources = call.operand<S32>("sources", {count}).data;
  const int32_t* targets = call.operand<S32>("targets", {count}).data;
  for (int64_t i = 0; i < count; ++i) {
    if (targets[i] >= 0) slots.write(rows.data[i], targets[i], slots.at(rows.data[i], sources[i]));
  }
}

// Copies each row's first `lengths` of `nodes` from `values` to the slots from `start` on. With no
// values, node n is the cache's own slot start + n.
void write_path(Call& call) {
  const Cache cache = read_cache_to_write(call);
  const int64_t heads = cache.shape[1], size = cache.shape[3];
  const auto pages = call.unchecked<S32, 2>("table");
  const int64_t batch = pages.shape[0];
  const PageTable table = full_table_of(pages, cache);
  const auto values = call.operand<F32>("values", {batch, heads, kAny, size});
  const int32_t* start = call.operand<S32>("start", {batch}).data;
  const auto nodes = call.operand<S32>("nodes", {batch, kAny});
  const int32_t* lengths = call.operand<S32>("lengths", {batch}).data;

  const int64_t tokens = values.shape[2], depth = nodes.shape[1], capacity = table.capacity();
  for (int64_t lane = 0; lane < batch * heads; ++lane) {
    const int64_t row = lane / heads, first = start[row];
    const int64_t count = std::min<int64_t>({lengths[row], depth, capacity - first});
    const auto slot = [&](int64_t position) {
      return cache.data + table.place(row, position, lane % heads, heads) * size;
    };
    for (int64_t i = std::max<int64_t>(-first, 0); i < count; ++i) {
      const int64_t node = nodes.data[row * depth + i];
      const float* from =
          tokens ? values.data + (lane * tokens + std::clamp<int64_t>(node, 0, tokens - 1)) * size
                 : slot(std::clamp<int64_t>(first + node, 0, capacity - 1));
      std::memmove(slot(first + i), from, size * sizeof(float));
    }
  }
}

// Leaves its result as XLA allocated it.
void allocate(Call&) {}

}  // namespace
}  // namespace jspec

JSPEC_EXPORT_HANDLER(split_heads);
JSPEC_EXPORT_HANDLER(attend);
JSPEC_EXPORT_HANDLER(attend_packed);
JSPEC_EXPORT_HANDLER(write_slots);
JSPEC_EXPORT_HANDLER(move_slots);
JSPEC_EXPORT_HANDLER(write_path);
JSPEC_EXPORT_HANDLER(allocate);
