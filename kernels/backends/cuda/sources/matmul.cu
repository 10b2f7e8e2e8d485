// A matmul whose time goes to latency or to memory, rather than to arithmetic.
//
// Each thread loads the blocks that it multiplies, and the caches serve what threads share. A warp
// computes 8 ROWS by 8 COLUMNS sums, and DEPTH_WARPS warps share K (split-K). Their partial sums
// are reduced in shared memory, from where `finish` takes them, WIDTH adjacent ones at a time.
// PARTS blocks may share K too, and then each gives a matrix of partial sums.
//
// Tensor cores do not mind which row, column or term goes where, so long as both operands agree.
// So a thread takes adjacent ones, for vectorized loads along whichever axis is contiguous.

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int PACK = TENSOR_CORES && IS_PACKED ? 2 : 1;  // the terms in a register
constexpr int STEP = 16 * PACK;                                     // those that a warp takes at once
constexpr int HEIGHT = 8 * ROWS * ROW_WARPS, BREADTH = 8 * COLUMNS * COLUMN_WARPS;
constexpr int TILES_DOWN = (M + HEIGHT - 1) / HEIGHT, TILES_ACROSS = (N + BREADTH - 1) / BREADTH;
constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS * DEPTH_WARPS;
constexpr int ROUND = STEP * DEPTH_WARPS * PARTS;  // the terms that they all take at once
constexpr int ITERATIONS = (K + ROUND * AHEAD - 1) / (ROUND * AHEAD) * AHEAD;
constexpr Index DEPTH = (Index)ITERATIONS * ROUND;

INLINE float widened(float x) { return x; }
INLINE float widened(uint16 x) { return WIDEN(x); }
// A small integer becomes the low bits of a float's fraction, which is quicker than converting it.
INLINE float widened(uint8 x) { return bitcast<float>(0x4b000000u | x) - 0x1p23f; }
INLINE float widened(int8 x) { return bitcast<float>(0x4b000080u ^ (uint8)x) - (0x1p23f + 128); }

// A block's TILE rows or columns of an operand, which has LENGTH of them, from the `first` on.
// It may be stored in a narrower type than it is multiplied in.
template <class Element, int LENGTH, int TILE, Index STRIDE, Index TERM_STRIDE, int ACROSS, int ALONG>
struct Operand {
  const Element* matrix;
  int first;

  // Loads COUNT adjacent values of the type T, unless they lie outside.
  template <int COUNT, class T> INLINE void get(T* values, int place, Index term) const {
    EACH_ELEMENT(COUNT) values[l] = 0;
    if ((LENGTH % TILE == 0 || place < LENGTH) && (K == DEPTH || term < K))
      load<COUNT>(values, (const T*)(matrix + (place * STRIDE + term * TERM_STRIDE)));
  }

  // Gets COUNT of them by 4 terms, in vectors of ACROSS by ALONG.
  template <int COUNT> INLINE void fetch(float (&block)[COUNT][4], int start, Index term) const {
    EACH(i, COUNT / ACROSS) EACH(k, 4 / ALONG) {
      Element vector[ACROSS * ALONG];
      const int place = first + start + i * ACROSS;
      if constexpr (sizeof(Element) < 4 && sizeof(vector) >= 4) {  // taken apart only once it is here
        uint32 words[sizeof(vector) / 4];
        get<sizeof(vector) / 4>(words, place, term + k * ALONG);
        constexpr int EACH_WORD = 4 / sizeof(Element);
        EACH_ELEMENT(ACROSS * ALONG) vector[l] = words[l / EACH_WORD] >> l % EACH_WORD * (32 / EACH_WORD);
      } else {
        get<ACROSS * ALONG>(vector, place, term + k * ALONG);
      }
      EACH_ELEMENT(ACROSS * ALONG)
        block[i * ACROSS + l % ACROSS][k * ALONG + l / ACROSS] = widened(vector[l]);
    }
  }

  // The same by 4 pairs of 16-bit terms.
  template <int COUNT> INLINE void fetch(uint32 (&block)[COUNT][4], int start, Index term) const {
    start += first;
    if constexpr (ALONG > 1) {
      EACH(i, COUNT) EACH(k, 8 / ALONG)
        get<ALONG / 2>(block[i] + k * ALONG / 2, start + i, term + k * ALONG);
    } else if constexpr (ACROSS > 1) {
      EACH(i, COUNT / ACROSS) EACH(k, 4) {
        uint32 pairs[2][ACROSS / 2];
        EACH_ELEMENT(2) get<ACROSS / 2>(pairs[l], start + i * ACROSS, term + 2 * k + l);
        EACH_ELEMENT(ACROSS) block[i * ACROSS + l][k] =
            __byte_perm(pairs[0][l / 2], pairs[1][l / 2], l % 2 ? 0x7632 : 0x5410);
      }
    } else {
      EACH(i, COUNT) EACH(k, 4) {
        uint16 pair[2];
        EACH_ELEMENT(2) get<1>(pair + l, start + i, term + 2 * k + l);
        block[i][k] = pair[0] | (uint32)pair[1] << 16;
      }
    }
  }

  // An aligned copy in shared memory, if STAGED. Each NAME has memory of its own.
  template <bool STAGED, char NAME> INLINE auto staged() const {
    if constexpr (STAGED) {
      constexpr int PITCH = DEPTH + 4 * PACK;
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
      return Operand<Element, TILE, TILE, PITCH, 1, 1, 4 * PACK>{copy, 0};
    } else {
      return *this;
    }
  }
};

using Left = Operand<LeftElement, M, HEIGHT, A_STRIDE, A_TERM_STRIDE, A_ACROSS, A_ALONG>;
using Right = Operand<RightElement, N, BREADTH, B_STRIDE, B_TERM_STRIDE, B_ACROSS, B_ALONG>;

#if TENSOR_CORES
INLINE uint32 for_mma(uint32 pair) { return pair; }

INLINE uint32 for_mma(float x) {
  uint32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return bits;
}

// Adds to a thread's two sums in each of two rows, which lie COLUMNS apart.
INLINE void mma(float* upper, float* lower, const uint32 (&x)[4], const uint32 (&y)[2]) {
  asm("mma.sync.aligned." MMA_FORM ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[COLUMNS]), "+f"(lower[0]), "+f"(lower[COLUMNS])
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
}

// Adds AHEAD steps, all of whose loads are in flight together. `row` is this thread's first, and
// `column` its warp's.
template <class A, class B>
INLINE void add_terms(float (*sums)[2 * COLUMNS], A a, B b, int row, int column, Index term,
                      bool is_first, const char* null, uint32& after) {
  const int lane = threadIdx.x % 32;
  Register x[AHEAD][ROWS][4], y[AHEAD][COLUMNS][4];
  term += lane % 4 * 4 * PACK;
  EACH(step, AHEAD) {
    if (!B_IS_EARLY) a.fetch(x[step], row, term + step * ROUND);
    b.fetch(y[step], column + lane / 4 * COLUMNS, term + step * ROUND);
  }
  if (B_IS_EARLY) {  // the weights are on their way while the kernel before this one ends
    if (is_first) after = await_earlier_kernel(null);
    a.matrix += after;
    EACH(step, AHEAD) a.fetch(x[step], row, term + step * ROUND);
  }
  EACH(step, AHEAD) EACH(half, 2) EACH(pair, (ROWS + 1) / 2) {
    uint32 left[4];
    EACH_ELEMENT(4) left[l] = l % 2 < ROWS ? for_mma(x[step][2 * pair + l % 2 % ROWS][2 * half + l / 2]) : 0;
    EACH_ELEMENT(COLUMNS) {
      const uint32 right[2] = {for_mma(y[step][l][2 * half]), for_mma(y[step][l][2 * half + 1])};
      mma(sums[2 * pair] + l, sums[2 * pair + 1] + l, left, right);
    }
  }
}
#else
template <class A, class B>
INLINE void add_terms(float (*sums)[2 * COLUMNS], A a, B b, int row, int column, Index term,
                      bool, const char*, uint32&) {
  static_assert(AHEAD == 1 && !B_IS_EARLY);
#pragma unroll
  for (int part = 0; part < STEP && part < K; part += 4) {
    float x[ROWS][4], y[2 * COLUMNS][4];
    a.fetch(x, row, term + part);
    b.fetch(y, column + threadIdx.x % 4 * 2 * COLUMNS, term + part);
    EACH(k, 4) EACH(i, ROWS) EACH(j, 2 * COLUMNS) sums[i][j] = fmaf(x[i][k], y[j][k], sums[i][j]);
  }
}
#endif

// Calls finish(place, values, after) for each WIDTH elements of this block's tile of the row-major result.
// It also gets the zero that `await_earlier_kernel` returned.
template <class Finish>
INLINE void multiply(const LeftElement* a, const RightElement* b, const char* null, Finish finish) {
  __shared__ __align__(16) float tile[DEPTH_WARPS][HEIGHT][BREADTH + 4];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int matrix = blockIdx.x / (TILES_DOWN * TILES_ACROSS);
  const int part = PARTS > 1 ? matrix / BATCHES : 0;
  const Index batch = matrix - part * BATCHES;
  const int top = blockIdx.x / TILES_ACROSS % TILES_DOWN * HEIGHT;
  const int left = blockIdx.x % TILES_ACROSS * BREADTH;
  const int layer = warp % DEPTH_WARPS;
  const int column = warp / DEPTH_WARPS % COLUMN_WARPS * 8 * COLUMNS;
  const int row = (warp / (DEPTH_WARPS * COLUMN_WARPS) * 8 + lane / 4) * ROWS;
  uint32 after = B_IS_EARLY ? 0 : await_earlier_kernel(null);
  a += after, b += after;
  const auto rows = Left{a + A_OFFSET + batch * A_BATCH_STRIDE, top}.staged<A_STAGED, 'a'>();
  const auto columns = Right{b + B_OFFSET + batch * B_BATCH_STRIDE, left}.staged<B_STAGED, 'b'>();
  if (A_STAGED || B_STAGED) __syncthreads();

  float sums[ROWS + ROWS % 2][2 * COLUMNS] = {};  // tensor cores take rows in pairs
#pragma unroll 1
  for (Index iteration = 0; iteration < ITERATIONS; iteration += AHEAD)
    add_terms(sums, rows, columns, row, column, iteration * ROUND + (part * DEPTH_WARPS + layer) * STEP,
              !iteration, null, after);
  EACH(i, ROWS) store<2 * COLUMNS>(&tile[layer][row + i][column + lane % 4 * 2 * COLUMNS], sums[i]);
  __syncthreads();

#pragma unroll 2
  for (int first = 0; first < HEIGHT * BREADTH; first += THREADS * WIDTH) {
    const int at = first + threadIdx.x * WIDTH, i = at / BREADTH, j = at % BREADTH;
    const bool in_tile = HEIGHT * BREADTH % (THREADS * WIDTH) == 0 || i < HEIGHT;
    if (in_tile && (M % HEIGHT == 0 || top + i < M) && (N % BREADTH == 0 || left + j < N)) {
      float total[WIDTH], other[WIDTH];
      load<WIDTH>(total, &tile[0][i][j]);
      EACH(below, DEPTH_WARPS - 1) {
        load<WIDTH>(other, &tile[below + 1][i][j]);
        EACH_ELEMENT(WIDTH) total[l] += other[l];
      }
      Result values[WIDTH];
      EACH_ELEMENT(WIDTH) values[l] = NARROW(total[l]);
      finish((matrix * M + top + i) * N + left + j, values, after);
    }
  }
}
