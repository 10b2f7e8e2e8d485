// A small matmul, whose time goes to latency rather than to arithmetic.
//
// Each thread loads the blocks that it multiplies, and the caches serve what threads share. A warp
// computes 8 ROWS by 8 COLUMNS sums, and DEPTH_WARPS warps share K (split-K). Their partial sums
// are reduced in shared memory, from where `finish` takes them, WIDTH adjacent ones at a time.
//
// Tensor cores do not mind which row, column or term goes where, so long as both operands agree.
// So a thread takes adjacent ones, for vectorized loads along whichever axis is contiguous.

constexpr int STEP = 16;  // the terms that a warp takes at once
constexpr int HEIGHT = 8 * ROWS * ROW_WARPS, BREADTH = 8 * COLUMNS * COLUMN_WARPS;
constexpr int TILES_DOWN = (M + HEIGHT - 1) / HEIGHT, TILES_ACROSS = (N + BREADTH - 1) / BREADTH;
constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS * DEPTH_WARPS;
constexpr int ITERATIONS = (K + STEP * DEPTH_WARPS - 1) / (STEP * DEPTH_WARPS);
constexpr int DEPTH = ITERATIONS * STEP * DEPTH_WARPS;

// A block's TILE rows or columns of an operand, which has LENGTH of them, from the `first` on.
template <int LENGTH, int TILE, int STRIDE, int TERM_STRIDE, int ACROSS, int ALONG> struct Operand {
  const Element* matrix;
  int first;

  // Gets COUNT of them by 4 terms, in vectors of ACROSS by ALONG. What lies outside is zero.
  template <int COUNT>
  INLINE void fetch(float (&block)[COUNT][4], int start, int first_term) const {
#pragma unroll
    for (int i = 0; i < COUNT; i += ACROSS) {
#pragma unroll
      for (int k = 0; k < 4; k += ALONG) {
        const int place = first + start + i, term = first_term + k;
        Element vector[ACROSS * ALONG] = {};
        if ((LENGTH % TILE == 0 || place < LENGTH) && (K == DEPTH || term < K))
          load<ACROSS * ALONG>(vector, matrix + (place * STRIDE + term * TERM_STRIDE));
        EACH_ELEMENT(ACROSS * ALONG) block[i + l % ACROSS][k + l / ACROSS] = WIDEN(vector[l]);
      }
    }
  }

  // An aligned copy in shared memory, if STAGED. Each NAME has memory of its own.
  template <bool STAGED, char NAME> INLINE auto staged() const {
    if constexpr (STAGED) {
      constexpr int PITCH = DEPTH + 4;
      __shared__ __align__(16) Element copy[TILE * PITCH];
      constexpr int AT_ONCE = THREADS / DEPTH, COUNT = (TILE + AT_ONCE - 1) / AT_ONCE;
      const int term = threadIdx.x % DEPTH, start = threadIdx.x / DEPTH;
      Element values[COUNT];  // a row beyond the last repeats it, and is never stored
      EACH_ELEMENT(COUNT) {
        const int place = minimum(first + start + l * AT_ONCE, LENGTH - 1);
        values[l] = matrix[place * STRIDE + minimum(term, K - 1)];
      }
      EACH_ELEMENT(COUNT) {
        const int i = start + l * AT_ONCE;
        if (TILE % AT_ONCE == 0 || i < TILE) copy[i * PITCH + term] = term < K ? values[l] : 0;
      }
      return Operand<TILE, TILE, PITCH, 1, 1, 4>{copy, 0};
    } else {
      return *this;
    }
  }
};

using Left = Operand<M, HEIGHT, A_STRIDE, A_TERM_STRIDE, A_ACROSS, A_ALONG>;
using Right = Operand<N, BREADTH, B_STRIDE, B_TERM_STRIDE, B_ACROSS, B_ALONG>;

#if TENSOR_CORES
INLINE uint32 to_tf32(float x) {
  uint32 bits = bitcast<uint32>(x);  // which is exact for the 16-bit types
  if (sizeof(Element) == 4) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  }
  return bits;
}

// Adds STEP terms. `row` is this thread's first, and `column` its warp's.
template <class A, class B>
INLINE void add_terms(float (&sums)[ROWS][2 * COLUMNS], A a, B b, int row, int column, int term) {
  const int lane = threadIdx.x % 32;
  float x[ROWS][4], y[COLUMNS][4];
  a.fetch(x, row, term + lane % 4 * 4);
  b.fetch(y, column + lane / 4 * COLUMNS, term + lane % 4 * 4);
#pragma unroll
  for (int k = 0; k < 4; k += 2) {
#pragma unroll
    for (int i = 0; i < ROWS; i += 2) {
      EACH_ELEMENT(COLUMNS)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[i][l]), "+f"(sums[i][COLUMNS + l]), "+f"(sums[i + 1][l]),
            "+f"(sums[i + 1][COLUMNS + l])
          : "r"(to_tf32(x[i][k])), "r"(to_tf32(x[i + 1][k])), "r"(to_tf32(x[i][k + 1])),
            "r"(to_tf32(x[i + 1][k + 1])), "r"(to_tf32(y[l][k])), "r"(to_tf32(y[l][k + 1])));
    }
  }
}
#else
template <class A, class B>
INLINE void add_terms(float (&sums)[ROWS][2 * COLUMNS], A a, B b, int row, int column, int term) {
#pragma unroll
  for (int part = 0; part < STEP && part < K; part += 4) {
    float x[ROWS][4], y[2 * COLUMNS][4];
    a.fetch(x, row, term + part);
    b.fetch(y, column + threadIdx.x % 4 * 2 * COLUMNS, term + part);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        EACH_ELEMENT(2 * COLUMNS) sums[i][l] = fmaf(x[i][k], y[l][k], sums[i][l]);
    }
  }
}
#endif

// Calls finish(place, values) for each WIDTH elements of this block's tile of the row-major result.
template <class Finish> INLINE void multiply(const Element* a, const Element* b, Finish finish) {
  __shared__ __align__(16) float tile[DEPTH_WARPS][HEIGHT][BREADTH + 4];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int matrix = blockIdx.x / (TILES_DOWN * TILES_ACROSS);
  const int top = blockIdx.x / TILES_ACROSS % TILES_DOWN * HEIGHT;
  const int left = blockIdx.x % TILES_ACROSS * BREADTH;
  const int layer = warp % DEPTH_WARPS;
  const int column = warp / DEPTH_WARPS % COLUMN_WARPS * 8 * COLUMNS;
  const int row = (warp / (DEPTH_WARPS * COLUMN_WARPS) * 8 + lane / 4) * ROWS;
  const auto rows = Left{a + A_OFFSET + matrix * A_BATCH_STRIDE, top}.staged<A_STAGED, 'a'>();
  const auto columns = Right{b + B_OFFSET + matrix * B_BATCH_STRIDE, left}.staged<B_STAGED, 'b'>();
  if (A_STAGED || B_STAGED) __syncthreads();

  float sums[ROWS][2 * COLUMNS] = {};
#pragma unroll UNROLLED
  for (int iteration = 0; iteration < ITERATIONS; ++iteration)
    add_terms(sums, rows, columns, row, column, (iteration * DEPTH_WARPS + layer) * STEP);
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    store<2 * COLUMNS>(&tile[layer][row + i][column + lane % 4 * 2 * COLUMNS], sums[i]);
  __syncthreads();

#pragma unroll 2
  for (int first = 0; first < HEIGHT * BREADTH; first += THREADS * WIDTH) {
    const int at = first + threadIdx.x * WIDTH, i = at / BREADTH, j = at % BREADTH;
    const bool in_tile = HEIGHT * BREADTH % (THREADS * WIDTH) == 0 || i < HEIGHT;
    if (in_tile && (M % HEIGHT == 0 || top + i < M) && (N % BREADTH == 0 || left + j < N)) {
      float total[WIDTH], part[WIDTH];
      load<WIDTH>(total, &tile[0][i][j]);
#pragma unroll
      for (int other = 1; other < DEPTH_WARPS; ++other) {
        load<WIDTH>(part, &tile[other][i][j]);
        EACH_ELEMENT(WIDTH) total[l] += part[l];
      }
      Element values[WIDTH];
      EACH_ELEMENT(WIDTH) values[l] = NARROW(total[l]);
      finish((matrix * M + top + i) * N + left + j, values);
    }
  }
}
