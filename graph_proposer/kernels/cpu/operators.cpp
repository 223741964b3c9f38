// The CPU kernels as torch operators, and as the C functions that a compiled graph calls. build.py has the shapes.
#include <ATen/Parallel.h>
#include <omp.h>
#include <torch/library.h>

#include "direct_calls.h"
#include "linear.h"
#include "pack.h"
#include "paged_attention.h"
#include "screen.h"

using at::get_num_threads, at::ScalarType, at::Tensor;

namespace {

template <typename T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

// The steps of the depth in one word of panels of this type. With several, the input has that type too.
int64_t steps_a_word(ScalarType type) {
  return type == ScalarType::Char ? Int8Row::STEPS : type == ScalarType::BFloat16 ? Bfloat16Row::STEPS : 1;
}

// Returns a function that every thread of a team calls with its sink. `scales` has a factor for each column.
auto product(const Tensor& x, const Tensor& panels, const Tensor& is_narrow, const std::optional<Tensor>& scales, int64_t columns) {
  const ScalarType type = panels.scalar_type();
  const int64_t rows = x.size(0), depth = panels.size(1), steps = steps_a_word(type);
  // float32 panels may hold bfloat16 in their first half, so that new values never change a tensor's type.
  const bool narrow = *data<bool>(is_narrow);
  TORCH_CHECK(x.scalar_type() == (steps > 1 ? type : ScalarType::Float) && x.size(1) == depth * steps &&
              columns <= panels.size(0) * PANEL, "the input does not fit the weights");
  return [=, input = x.data_ptr(), weights = panels.data_ptr(), factors = scales ? data<float>(*scales) : nullptr](auto sink) {
    const auto scaled = [&](int64_t row, int64_t column, float* values, int64_t count) {
      for (int64_t j = 0; factors && j < count; ++j) values[j] *= factors[column + j];
      sink(row, column, values, count);
    };
    if (type == ScalarType::Char)
      multiply(input, rows, static_cast<Int8Row*>(weights), depth, columns, scaled);
    else if (type == ScalarType::BFloat16)
      multiply(input, rows, static_cast<Bfloat16Row*>(weights), depth, columns, scaled);
    else if (type == ScalarType::Half)
      multiply(input, rows, static_cast<HalfRow*>(weights), depth, columns, scaled);
    else if (narrow)
      multiply(input, rows, static_cast<NarrowRow*>(weights), depth, columns, scaled);
    else
      multiply(input, rows, static_cast<WideRow*>(weights), depth, columns, scaled);
  };
}

Tensor packed_linear(Tensor x, const Tensor& panels, const Tensor& is_narrow, const std::optional<Tensor>& scales,
                     int64_t columns) {
  x = x.contiguous();
  Tensor result = allocate({x.size(0), columns}, ScalarType::Float);
  float* out = data<float>(result);
  const auto run = product(x, panels, is_narrow, scales, columns);
#pragma omp parallel num_threads(get_num_threads())
  run([=](int64_t row, int64_t column, const float* values, int64_t count) {
    std::copy_n(values, count, out + row * columns + column);
  });
  return result;
}

// Each row's best score and its first index. Every thread of a team calls `search` to raise a Best[rows] of its own.
template <typename Search>
std::tuple<Tensor, Tensor> best_of_threads(int64_t rows, Search search) {
  const int64_t threads = get_num_threads();
  std::vector<Best> found(threads * rows);
#pragma omp parallel num_threads(threads)
  search(&found[omp_get_thread_num() * rows]);
  Tensor scores = allocate({rows}, ScalarType::Float), indices = allocate({rows}, ScalarType::Long);
  for (int64_t row = 0; row < rows; ++row) {
    Best best = found[row];
    for (int64_t thread = 1; thread < threads; ++thread) {
      const Best other = found[thread * rows + row];
      if (other.score > best.score || (other.score == best.score && other.column < best.column)) best = other;
    }
    data<float>(scores)[row] = best.score, data<int64_t>(indices)[row] = best.column;
  }
  return {scores, indices};
}

// The largest element of each row of the product, and its first index. The product itself is never stored.
std::tuple<Tensor, Tensor> packed_linear_max(Tensor x, const Tensor& panels, const Tensor& is_narrow,
                                             const std::optional<Tensor>& scales, int64_t columns) {
  x = x.contiguous();
  const auto run = product(x, panels, is_narrow, scales, columns);
  return best_of_threads(x.size(0), [&](Best* mine) {
    run([mine](int64_t row, int64_t column, const float* values, int64_t count) {
      const float best = mine[row].score;
      int better = 0;  // seldom any, and counting them runs on whole vectors
#pragma omp simd reduction(+ : better)
      for (int64_t j = 0; j < count; ++j) better += values[j] > best;
      for (int64_t j = 0; better && j < count; ++j)
        if (values[j] > mine[row].score) mine[row] = {values[j], column + j};
    });
  });
}

template <typename Scalar>
std::tuple<Tensor, Tensor> screen_as(const Tensor& x, const Tensor& weight, const Tensor& panels, const Tensor& scales) {
  const Screen screen(data<float>(x), x.size(0), x.size(1));
  const Matrix<Scalar> matrix{data<Scalar>(weight), weight.size(0), weight.size(1)};
  return best_of_threads(x.size(0), [&](Best* mine) { screen.search(matrix, data<Int8ByInt16Row>(panels), data<float>(scales), mine); });
}

// The same for `weight` itself, of which `panels` and `scales` are the int8 copy.
std::tuple<Tensor, Tensor> screened_max(const Tensor& x, const Tensor& weight, const Tensor& panels, const Tensor& scales) {
  TORCH_CHECK(x.scalar_type() == ScalarType::Float && x.size(1) == weight.size(1) && panels.scalar_type() == ScalarType::Char &&
              panels.size(1) == (x.size(1) + 3) / 4 && weight.size(0) <= panels.size(0) * PANEL &&
              scales.size(0) == weight.size(0), "the input does not fit the weights");
  const ScalarType type = weight.scalar_type();
  const auto run = type == ScalarType::Float      ? screen_as<float>
                   : type == ScalarType::BFloat16 ? screen_as<at::BFloat16>
                                                  : screen_as<at::Half>;
  return run(x.contiguous(), weight.contiguous(), panels, scales);
}

template <typename Scalar>
bool pack_as(const Tensor& weight, const Tensor& panels, const std::optional<Tensor>& scales) {
  const Matrix<Scalar> matrix{data<Scalar>(weight), weight.size(0), weight.size(1)};
  uint32_t* out = data<uint32_t>(panels);
  const int64_t count = panels.size(0), threads = get_num_threads();
  if (scales)
    matrix.pack_int8(out, count, threads, data<float>(*scales));
  else if (panels.scalar_type() == ScalarType::Half)
    matrix.pack_halves(out, count, threads);
  else if (steps_a_word(panels.scalar_type()) == 2)
    matrix.pack_pairs(out, count, threads);
  else if (!matrix.pack_narrow(out, count, threads))
    matrix.pack_wide(out, count, threads);
  else
    return panels.scalar_type() == ScalarType::Float;
  return false;
}

// Returns whether panels of float32 now hold bfloat16 in their first half. With `scales` the panels hold int8.
bool pack(Tensor weight, Tensor panels, std::optional<Tensor> scales) {
  const ScalarType type = weight.scalar_type();
  const ScalarType format = scales ? ScalarType::Char : type;
  TORCH_CHECK((type == ScalarType::Float || type == ScalarType::BFloat16 || type == ScalarType::Half) &&
              panels.scalar_type() == format &&
              panels.size(1) == (weight.size(1) + steps_a_word(format) - 1) / steps_a_word(format) &&
              weight.size(0) <= panels.size(0) * PANEL, "the panels do not fit the weights");
  const auto run = type == ScalarType::Float      ? pack_as<float>
                   : type == ScalarType::BFloat16 ? pack_as<at::BFloat16>
                                                  : pack_as<at::Half>;
  return run(weight.contiguous(), panels, scales);
}

// A cache is [blocks, block_size, kv_heads, dim]. In AMX's tiles, block_size and dim are each two dimensions.
template <typename Scalar>
Pages<Scalar> pages_of(const Tensor& cache, int64_t head, const int32_t* table) {
  const bool is_in_tiles = cache.dim() == 6;
  const auto axis = [&](int dim) {
    return is_in_tiles ? Axis{cache.size(dim) * cache.size(dim + 1), cache.size(dim + 1), cache.stride(dim), cache.stride(dim + 1)}
                       : Axis{cache.size(dim), cache.size(dim), 0, cache.stride(dim)};
  };
  const int heads = cache.dim() / 2;
  return {data<Scalar>(cache) + head * cache.stride(heads), table, cache.stride(0), axis(1), axis(heads + 1), is_in_tiles};
}

void check_layout(const Tensor& keys, const Tensor& values) {
  if (keys.dim() == 4 && values.dim() == 4) {
    TORCH_CHECK(values.stride(3) == 1, "a value's elements must be adjacent in the cache");
    return;
  }
  TORCH_CHECK(keys.dim() == 6 && values.dim() == 6 && keys.scalar_type() == ScalarType::BFloat16 &&
              keys.size(1) * keys.size(2) % SPAN == 0 &&
              keys.size(2) == 16 && keys.stride(2) == 2 && keys.size(5) == 2 && keys.stride(5) == 1 &&
              values.size(5) == 16 && values.stride(5) == 2 && values.size(2) == 2 && values.stride(2) == 1,
              "the cache is not in AMX's tiles");
}

constexpr int64_t SHORTEST_PART = 256;  // positions. Fewer do not pay for waking a thread

template <typename Scalar>
void attend_all(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& table,
                const Tensor& lengths, const Tensor& first_visible, float scale, const Tensor& out, const Tensor& lse) {
  const int64_t kv_heads = query.size(1), items = query.size(0) * kv_heads, count = query.size(2), dim = query.size(3);
  const int64_t width = table.size(1), threads = get_num_threads();
  float *queries = data<float>(query), *outs = data<float>(out), *lses = data<float>(lse);
  const int32_t *tables = data<int32_t>(table), *length = data<int32_t>(lengths);
  const int32_t* starts = first_visible.defined() ? data<int32_t>(first_visible) : nullptr;
  const int64_t query_len = starts ? first_visible.size(1) : 1;
  // A small batch has fewer KV heads than a server has cores, so its contexts are cut into parts.
  const int64_t longest = *std::max_element(length, length + query.size(0));
  const int64_t parts = std::max<int64_t>(1, std::min(threads / items, longest / SHORTEST_PART));
  std::vector<float> later_outs((parts - 1) * items * count * dim), later_lses((parts - 1) * items * count);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < parts * items; ++task) {
    const int64_t part = task / items, item = task % items, row = item / kv_heads, head = item % kv_heads;
    const auto k = pages_of<Scalar>(keys, head, tables + row * width), v = pages_of<Scalar>(values, head, tables + row * width);
    const WindowStarts first{starts ? starts + row * query_len : nullptr, count / query_len};
    const int64_t end = std::clamp<int64_t>(length[row], 0, width * k.positions.size), begin = std::min(first.of(0), end);
    const auto edge = [&](int64_t index) { return begin + (end - begin) * index / parts; };
    attend(queries + item * count * dim, count, k, v, edge(part), edge(part + 1), first, scale,
           part ? &later_outs[(task - items) * count * dim] : outs + item * count * dim,
           part ? &later_lses[(task - items) * count] : lses + item * count);
  }
  for (size_t later = 0; later < later_lses.size(); ++later) {
    const int64_t q = later % (items * count);
    merge(outs + q * dim, lses[q], &later_outs[later * dim], later_lses[later], dim);
  }
}

// `first_visible` is [num_reqs, query_len]: where the sliding window of each query's position starts.
std::tuple<Tensor, Tensor> paged_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& table,
                                           const Tensor& lengths, double scale, const std::optional<Tensor>& first_visible) {
  TORCH_CHECK(table.scalar_type() == ScalarType::Int && lengths.scalar_type() == ScalarType::Int, "need int32");
  check_layout(keys, values);
  const Tensor starts = first_visible ? first_visible->contiguous() : Tensor();
  TORCH_CHECK(!first_visible || (starts.scalar_type() == ScalarType::Int && starts.size(0) == query.size(0) &&
              query.size(2) % starts.size(1) == 0), "the windows' starts do not fit the queries");
  Tensor out = allocate(query.sizes(), ScalarType::Float);
  Tensor lse = allocate({query.size(0), query.size(1), query.size(2), 1}, ScalarType::Float);
  const ScalarType type = keys.scalar_type();
  const auto run = type == ScalarType::Float      ? attend_all<float>
                   : type == ScalarType::BFloat16 ? attend_all<at::BFloat16>
                                                  : attend_all<at::Half>;
  run(query.contiguous(), keys, values, table.contiguous(), lengths.contiguous(), starts, scale, out, lse);
  return {out, lse};
}

constexpr int64_t SHARED_WRITE = 32768;  // elements. Fewer do not pay for waking the threads

// cache[slots] = rows, but for slots below 0. Only the size of `Bits` matters.
template <typename Bits>
void write_rows(const Tensor& cache, const Tensor& rows, const Tensor& slots) {
  const int64_t count = slots.size(0), heads = cache.size(cache.dim() / 2);
  const auto first = pages_of<Bits>(cache, 0, nullptr);
  const int64_t dim = first.elements.size, end = cache.size(0) * first.positions.size;
  const bool is_wide = slots.scalar_type() == ScalarType::Long;
  TORCH_CHECK(rows.scalar_type() == cache.scalar_type() && rows.numel() == count * heads * dim &&
              cache.element_size() == sizeof(Bits) && (is_wide || slots.scalar_type() == ScalarType::Int),
              "the rows do not fit the cache");
  const auto slot_of = [&](int64_t row) { return is_wide ? data<int64_t>(slots)[row] : data<int32_t>(slots)[row]; };
  for (int64_t row = 0; row < count; ++row) TORCH_CHECK(slot_of(row) < end, "a slot lies past the cache");
#pragma omp parallel for num_threads(get_num_threads()) if (rows.numel() >= SHARED_WRITE)
  for (int64_t head = 0; head < heads; ++head) {
    const auto pages = pages_of<Bits>(cache, head, nullptr);
    for (int64_t row = 0; row < count; ++row)
      if (const int64_t slot = slot_of(row); slot >= 0) pages.store(slot, data<Bits>(rows) + (row * heads + head) * dim);
  }
}

void write_cache(Tensor keys, Tensor values, Tensor key, Tensor value, Tensor slots) {
  check_layout(keys, values);
  slots = slots.contiguous();
  const auto write = keys.element_size() == 4 ? write_rows<uint32_t> : write_rows<uint16_t>;
  write(keys, key.contiguous(), slots);
  write(values, value.contiguous(), slots);
}

std::tuple<int64_t, int64_t> layout() { return {PANEL, Bfloat16Row::STEPS}; }

}  // namespace

// One for each operator that a graph can hold, with the parameters of its schema below, and then its results.
DIRECT_CALL(packed_linear)(Handle x, Handle panels, Handle is_narrow, Handle* scales, int64_t columns, Handle* out) {
  return give(packed_linear(borrow(x), borrow(panels), borrow(is_narrow), borrow(scales), columns), out);
}

DIRECT_CALL(packed_linear_max)(Handle x, Handle panels, Handle is_narrow, Handle* scales, int64_t columns,
                               Handle* score, Handle* index) {
  return give(packed_linear_max(borrow(x), borrow(panels), borrow(is_narrow), borrow(scales), columns), score, index);
}

DIRECT_CALL(screened_max)(Handle x, Handle weight, Handle panels, Handle scales, Handle* score, Handle* index) {
  return give(screened_max(borrow(x), borrow(weight), borrow(panels), borrow(scales)), score, index);
}

DIRECT_CALL(paged_attention)(Handle query, Handle keys, Handle values, Handle table, Handle lengths, double scale,
                             Handle* first_visible, Handle* out, Handle* lse) {
  const auto results = paged_attention(borrow(query), borrow(keys), borrow(values), borrow(table), borrow(lengths), scale,
                                       borrow(first_visible));
  return give(results, out, lse);
}

TORCH_LIBRARY(graph_proposer, library) {
  library.def("layout() -> (int, int)", layout);
  library.def("pack(Tensor weight, Tensor(a!) panels, Tensor(b!)? scales) -> bool");
  library.def("packed_linear(Tensor x, Tensor panels, Tensor is_narrow, Tensor? scales, int columns) -> Tensor");
  library.def("packed_linear_max(Tensor x, Tensor panels, Tensor is_narrow, Tensor? scales, int columns) -> (Tensor, Tensor)");
  library.def("screened_max(Tensor x, Tensor weight, Tensor panels, Tensor scales) -> (Tensor, Tensor)");
  library.def("paged_attention(Tensor query, Tensor keys, Tensor values, Tensor table, Tensor lengths, float scale, "
              "Tensor? first_visible=None) -> (Tensor, Tensor)");
  library.def("write_cache(Tensor(a!) keys, Tensor(b!) values, Tensor key, Tensor value, Tensor slots) -> ()");
}

TORCH_LIBRARY_IMPL(graph_proposer, CPU, library) {
  library.impl("pack", TORCH_FN(pack));
  library.impl("packed_linear", TORCH_FN(packed_linear));
  library.impl("packed_linear_max", TORCH_FN(packed_linear_max));
  library.impl("screened_max", TORCH_FN(screened_max));
  library.impl("paged_attention", TORCH_FN(paged_attention));
  library.impl("write_cache", TORCH_FN(write_cache));
}
