// Matmuls on tensor cores, 64 rows at a time. A warpgroup shares them.
//
// A tile is 64 rows in shared memory, stored as panels that are 128 bytes wide. A `Square` is
// 64 x 64 accumulators in the registers of a warpgroup.

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int THREADS = 128 * WARPGROUPS;
constexpr int CHUNK = 16 / sizeof(Element);  // the elements in one copy
constexpr int PANEL = 8 * CHUNK, PANEL_BYTES = 64 * 128;
constexpr int SQUARE_BYTES = 64 * 64 * sizeof(Element);

// One of the kernel's buffers, as an array of four axes.
template <class T, int NUMBER_, int64 OFFSET, int64 A, int64 B, int64 C, int64 D> struct Strided {
  static constexpr int NUMBER = NUMBER_;
  const char* start;
  INLINE T* operator()(int a, int b, int c, int d) const {
    return (T*)start + OFFSET + a * A + b * B + c * C + d * D;
  }
};
#define READ(Array) Array{SLOT(inputs, Array::NUMBER)}
#define WRITE(Array) Array{SLOT(outputs, Array::NUMBER)}

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp_top() { return threadIdx.x / 32 % 4 * 16; }  // a warp holds 16 rows of a square
// The shuffle tells the compiler that a whole warp agrees.
INLINE int own_warpgroup() { return WARPGROUPS > 1 ? __shfl_sync(~0u, threadIdx.x / 128, 0) : 0; }

// The XOR swizzle spreads each column of chunks over all the banks, to avoid conflicts.
INLINE int chunk_place(int tile, int row, int chunk) {
  return tile + chunk / 8 * PANEL_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

INLINE int element_place(int tile, int row, int column) {
  return chunk_place(tile, row, column / CHUNK) + column % CHUNK * sizeof(Element);
}

// The place of an element that is whole groups of 8 rows, and whole panels, further on. Said this
// way, the distance becomes a constant in the instruction.
INLINE int further(int place, int rows, int columns) {
  return place + rows * 128 + columns / PANEL * PANEL_BYTES;
}

struct Source {
  const Element* address;
  bool exists;
};

// COPIERS threads start to fill a tile. `source(row, column)` says where that chunk comes from.
template <int COLUMNS, int COPIERS, class Find> INLINE void copy_tile(int tile, Find source) {
  static_assert(512 % COPIERS == 0);
  const int top = threadIdx.x % COPIERS / 8, chunk = threadIdx.x % 8;
  const int place = chunk_place(tile, top, chunk);
  EACH(panel, COLUMNS / PANEL) EACH(pass, 512 / COPIERS) {
    const Source from = source(top + pass * COPIERS / 8, panel * PANEL + chunk * CHUNK);
    start_copy(place + panel * PANEL_BYTES + pass * COPIERS * 16, from.address, from.exists);
  }
}

// Runs `use(step, stage)` for each step, while `load(step, stage)` fetches those ahead of it.
template <class Load, class Use> INLINE void pipeline(int steps, Load load, Use use) {
  EACH(step, STAGES - 1) {
    if (step < steps) load(step, step);
    end_copies();
  }
#pragma unroll 1
  for (uint32 step = 0; (int)step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();
    const int ahead = step + STAGES - 1;
    if (ahead < steps) load(ahead, (step + STAGES - 1) % STAGES);
    end_copies();
    use(step, step % STAGES);
  }
  await_copies<0>();
  __syncthreads();
}

// A thread holds parts of two rows, 8 apart. Four neighbouring threads hold the whole of them.
struct Square {
  float at[32];
  static INLINE int half(int i) { return i / 2 % 2; }
  static INLINE int row(int i) { return warp_top() + lane() / 4 + 8 * half(i); }
  static INLINE int column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
};

template <class Op> INLINE float across_row(float x, Op op) {
  x = op(x, __shfl_xor_sync(~0u, x, 1));
  return op(x, __shfl_xor_sync(~0u, x, 2));
}

INLINE float row_sum(float x) { return across_row(x, [](float a, float b) { return a + b; }); }

// A square as the left operand of a matmul: four words for each step of 32 bytes.
struct Factor {
  static constexpr int STEPS = 32 / CHUNK;
  uint32 at[4 * STEPS];
};

#if IS_HALF
INLINE Factor factor(const Square& x) {
  Factor result;
  EACH(i, 16) result.at[i] = rounded_pair(x.at[2 * i], x.at[2 * i + 1]);
  return result;
}

INLINE Factor transposed_factor(int tile) {
  Factor result;
  const int row = lane() % 8 + lane() / 16 * 8, chunk = warp_top() / 8 + lane() / 8 % 2;
  EACH(k, 4) load_matrices<true>(result.at + 4 * k, chunk_place(tile, 16 * k + row, chunk));
  return result;
}
#else
// Tensor cores expect columns c and c + 4 in a thread, and get 2c and 2c + 1. The sum is the same,
// since `add_matmul` takes the right operand's rows in that order too.
INLINE Factor factor(const Square& x) {
  Factor result;
  EACH(i, 32) result.at[i] = bitcast<uint32>(x.at[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
  return result;
}

INLINE Factor transposed_factor(int tile) {
  Square x;
  EACH(i, 32) {
    const int place = element_place(tile, Square::column(i % 4), Square::row(i));
    x.at[i] = shared<float>(further(place, i / 4 * 8, 0));
  }
  return factor(x);
}
#endif

#if SPLITS_FLOATS
// Tensor cores read 11 bits of a float32. Its nearest such number and the rest carry 22 together.
// An infinity or NaN goes into the rest, which is only ever multiplied by a leading part.
template <int COUNT> INLINE void split(const uint32* words, uint32* leading, uint32* rest) {
  EACH(i, COUNT) {
    const float x = bitcast<float>(words[i]), largest = 0x1.ffcp127f;
    leading[i] = (bitcast<uint32>(fminf(fmaxf(x, -largest), largest)) + 0x1000) & 0xffffe000;
    rest[i] = bitcast<uint32>(x - bitcast<float>(leading[i]));
  }
}

// Tensor cores also truncate as they add, so the long sum is kept out of them.
INLINE void mma_step(float* c, const uint32* a, const uint32* b) {
  uint32 a_leading[4], a_rest[4], b_leading[2], b_rest[2];
  split<4>(a, a_leading, a_rest);
  split<2>(b, b_leading, b_rest);
  float part[4] = {};
  warp_mma(part, a_rest, b_leading);
  warp_mma(part, a_leading, b_rest);
  warp_mma(part, a_leading, b_leading);
  EACH(i, 4) c[i] += part[i];
}
#else
INLINE void mma_step(float* c, const uint32* a, const uint32* b) { warp_mma(c, a, b); }
#endif

// The two matmuls below may still be running when they return. This waits for all but the latest
// PENDING, one of which must have made `c`.
template <int PENDING = 0> INLINE void finish(Square& c) {
#if HAS_WGMMA
  await_mmas<IS_HALF ? PENDING : 0>();
  pin(c.at);
#endif
}

// c (+)= a b^T, for the first DEPTH columns of two tiles.
template <int DEPTH> INLINE void matmul_transposed(Square& c, int a, int b, bool adds = false) {
  constexpr int STEPS = (DEPTH / CHUNK + 1) / 2;
#if HAS_WGMMA
  pin(c.at);
  begin_mmas();
  EACH(k, STEPS) warpgroup_mma(c.at, chunk_place(a, 0, 2 * k), chunk_place(b, 0, 2 * k), adds || k);
  commit_mmas();
#else
  if (!adds) c = {};
#pragma unroll(SPLITS_FLOATS ? 1 : STEPS)
  for (int k = 0; k < STEPS; ++k) {
    uint32 left[4], right[4];
    load_matrices<false>(left, chunk_place(a, warp_top() + lane() % 16, 2 * k + lane() / 16));
    EACH(j, 4) {
      const int row = 16 * j + lane() % 8 + lane() / 16 * 8;
      load_matrices<false>(right, chunk_place(b, row, 2 * k + lane() / 8 % 2));
      EACH(n, 2) mma_step(c.at + 8 * j + 4 * n, left, right + 2 * n);
    }
  }
#endif
}

// c += a b, for the first 64 columns of a tile. Those from COLUMNS on may be left out.
template <int COLUMNS> INLINE void add_matmul(Square& c, const Factor& a, int b) {
#if IS_HALF && HAS_WGMMA
  pin(c.at);
  begin_mmas();
  EACH(k, 4) warpgroup_mma(c.at, a.at + 4 * k, chunk_place(b, 16 * k, 0));
  commit_mmas();
#elif IS_HALF
  EACH(k, 4) EACH(j, COLUMNS < 64 ? (COLUMNS + 15) / 16 : 4) {
    uint32 right[4];
    load_matrices<true>(right, chunk_place(b, 16 * k + lane() % 16, 2 * j + lane() / 16));
    EACH(n, 2) mma_step(c.at + 8 * j + 4 * n, a.at + 4 * k, right + 2 * n);
  }
#else
  // Unrolled, split-float matmuls take seconds to compile. So the words move down to meet the loop.
  Factor left = a;
#pragma unroll(SPLITS_FLOATS ? 1 : 8)
  for (int k = 0; k < 8; ++k) {
    EACH(n, COLUMNS < 64 ? (COLUMNS + 7) / 8 : 8) {
      uint32 right[2];
      EACH(i, 2) {
        const int place = element_place(b, lane() % 4 * 2 + i, 8 * n % PANEL + lane() / 4);
        right[i] = shared<uint32>(further(place, 8 * k, 8 * n));
      }
      mma_step(c.at + 4 * n, left.at, right);
    }
    EACH(i, 28) left.at[i] = left.at[i + 4];
  }
#endif
}

// Rounds a square and stores what `destination(row, column)` gives an address for. It passes
// through a tile that nothing else is using, so that each store is a whole chunk.
template <class Find> INLINE void store_square(const Square& x, int tile, Find destination) {
  __syncwarp();
  EACH(pair, 16) {
    const int row = Square::row(2 * pair), column = Square::column(2 * pair);
    Element* place = &shared<Element>(element_place(tile, row, column));
#if IS_HALF
    *(uint32*)place = rounded_pair(x.at[2 * pair], x.at[2 * pair + 1]);
#else
    store<2>(place, x.at + 2 * pair);
#endif
  }
  __syncwarp();
  EACH(panel, 64 / PANEL) EACH(pass, 4) {
    const int row = warp_top() + 4 * pass + lane() / 8, chunk = 8 * panel + lane() % 8;
    typedef VectorOf<uint32, 4> Chunk;
    if (Element* to = destination(row, chunk * CHUNK))
      *(Chunk*)to = shared<Chunk>(chunk_place(tile, row, chunk));
  }
}
