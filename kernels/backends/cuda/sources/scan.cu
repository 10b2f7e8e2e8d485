// Running totals along the middle axis of [OUTER, LENGTH, INNER], combined in a fixed order.
//
// A strip is COLUMNS neighbouring lines, or one of CHUNKS parts of them. WARPS warps go through it a
// tile at a time. In a warp, neighbouring lanes have neighbouring columns, and then places.
// With several chunks, a first launch finds the total of each.

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int DOWN = 32 / COLUMNS, TILE = WARPS * ITEMS * DOWN;  // places, of a load and of a tile
constexpr int ACROSS = (INNER + COLUMNS - 1) / COLUMNS, THREADS = 32 * WARPS * STRIPS;
static_assert(WARPS == 1 || STRIPS == 1);

// Carries `total` over `count` places. `get(place)` gives an element, and `put(place, x)` takes its
// running total.
template <class Get, class Put> INLINE Total scan(Total total, int count, Get get, Put put) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % WARPS, column = lane % COLUMNS;
#pragma unroll 1
  for (int start = 0; start < count; start += TILE) {
    const int first = start + warp * ITEMS * DOWN + lane / COLUMNS;
    Total x[ITEMS], own = IDENTITY;
    EACH(i, ITEMS) x[i] = first + i * DOWN < count ? get(first + i * DOWN) : IDENTITY;
    EACH(i, ITEMS) {
      EACH(level, 5) if (COLUMNS << level < 32) {
        const Total earlier = __shfl_up_sync(~0u, x[i], COLUMNS << level);
        if (lane >= COLUMNS << level) x[i] = COMBINE(earlier, x[i]);
      }
      const Total last = DOWN > 1 ? __shfl_sync(~0u, x[i], 32 - COLUMNS + column) : x[i];
      x[i] = COMBINE(own, x[i]), own = COMBINE(own, last);
    }
    Total before = IDENTITY;
    if constexpr (WARPS > 1) {
      __shared__ Total totals[WARPS][COLUMNS];
      __syncthreads();
      if (lane < COLUMNS) totals[warp][lane] = own;
      __syncthreads();
      own = IDENTITY;
      EACH(other, WARPS) {
        if (other == warp) before = own;
        own = COMBINE(own, totals[other][column]);
      }
    }
    before = COMBINE(total, before), total = COMBINE(total, own);
    EACH(i, ITEMS) if (first + i * DOWN < count) put(first + i * DOWN, COMBINE(before, x[i]));
  }
  return total;
}

// The arguments are the operand, the result, and the totals [OUTER, CHUNKS, INNER].
KERNEL(running_totals, LAUNCH_BOUNDS(THREADS, 1024 / THREADS), 3) {
  const uint32 strip = blockIdx.x * STRIPS + threadIdx.x / (32 * WARPS);
  const int64 outer = strip / (ACROSS * CHUNKS);
  if (outer >= OUTER) return;
  const int chunk = strip / ACROSS % CHUNKS, first = chunk * CHUNK;
  const int count = CHUNKS > 1 ? minimum(CHUNK, LENGTH - first) : LENGTH;
  const int wanted = strip % ACROSS * COLUMNS + threadIdx.x % COLUMNS;
  const int column = minimum(wanted, INNER - 1);
  const bool exists = INNER % COLUMNS == 0 || wanted < INNER;
  const auto offset = [=](int place) {
    return (outer * LENGTH + (REVERSE ? LENGTH - 1 - first - place : first + place)) * INNER + column;
  };
  const Element* const x = (const Element*)SLOT(inputs, 0);
  const auto get = [=](int place) { return (Total)WIDEN(x[offset(place)]); };
  const auto drop = [](int, Total) {};
#if FINDS_TOTALS
  const Total total = scan(IDENTITY, count, get, drop);
  if (exists && threadIdx.x % (32 * WARPS) < COLUMNS)
    ((Total*)SLOT(outputs, 2))[(outer * CHUNKS + chunk) * INNER + column] = total;
#else
  const Total* const totals = (const Total*)SLOT(inputs, 2) + outer * CHUNKS * INNER + column;
  const Total earlier = scan(IDENTITY, chunk, [=](int k) { return totals[(int64)k * INNER]; }, drop);
  Element* const result = (Element*)SLOT(outputs, 1);
  scan(earlier, count, get, [=](int place, Total value) {
    if (exists) result[offset(place)] = NARROW(value);
  });
#endif
}
