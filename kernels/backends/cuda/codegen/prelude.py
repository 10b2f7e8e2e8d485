"""The device functions that emitted kernels call. They stand in for CUDA's headers, which would
take longer to compile than most kernels do."""

# How many 8-byte words fit, with a few more, in the 4 KiB of a kernel's parameters.
MAX_WORDS = 480

PRELUDE = f"constexpr int MAX_WORDS = {MAX_WORDS};\n"
PRELUDE += r"""
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef uint16 float16;
typedef uint16 bfloat16;

#define INLINE __device__ __forceinline__
// Unrolled loops over the elements that a thread holds in registers: by vectors, and one by one.
#define EACH_VECTOR(count, width) _Pragma("unroll") for (int l = 0; l < count; l += width)
#define EACH_ELEMENT(count) EACH_VECTOR(count, 1)

// A slot's address; or, if odd, one more than the address of a word that holds it.
template <int N, bool FITS = N <= MAX_WORDS> struct Slots { uint64 at[N]; };
template <int N> struct Slots<N, false> { const uint64* at; };  // in device memory
INLINE uint64 resolved(uint64 word) { return (uint32)word & 1 ? __ldg((uint64*)(word - 1)) : word; }

// A kernel may start while the one before it runs (see `Graph.add_call`), so it must wait here.
// Then it lets the next one start. One thread says so for its block, as each signal takes time.
// Compilers move loads of restricted inputs past any barrier, so their addresses must add the
// result: a zero that only comes out of a loop around the wait, which never repeats.
INLINE uint32 await_earlier_kernel(const char* null) {
#if __CUDA_ARCH__ >= 900
  uint32 zero = (uint64)null;
  asm volatile("{ .reg .pred again; .reg .b32 bit; WAIT: griddepcontrol.wait; shr.u32 %0, %0, 1; "
               "and.b32 bit, %0, 1; setp.ne.u32 again, bit, 0; @again bra.uni WAIT; }"
               : "+r"(zero) :: "memory");
  if (threadIdx.x == 0) asm volatile("griddepcontrol.launch_dependents;");
  return zero;
#else
  return 0;
#endif
}

// Addresses count from `inputs` or `outputs`, two null pointers. Only for what it derives from
// a restricted parameter does the compiler move loads past stores. It would also take it that no
// other thread writes there, and keep values across barriers, so `outputs` is made to escape.
#define KERNEL_AFTER(zero, name, count, ...) \
  INLINE void name##_body(const char*, char*, const Slots<count>&); \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name( \
      const char* __restrict__ inputs, char* __restrict__ outputs, \
      const __grid_constant__ Slots<count> slots) { \
    asm volatile("" ::"l"(outputs) : "memory"); \
    name##_body(inputs + zero, outputs, slots); \
  } \
  INLINE void name##_body(const char* inputs, char* outputs, const Slots<count>& slots)
#define KERNEL(name, threads, count) \
  KERNEL_AFTER(await_earlier_kernel(outputs), name, count, threads)
#define EARLY_KERNEL(name, threads, count) KERNEL_AFTER(0, name, count, threads)  // waits itself
#define LAUNCH_BOUNDS(threads, blocks) threads, blocks
#define SLOT(origin, k) (origin + resolved(slots.at[k]))

template <class T, int N>
struct alignas(sizeof(T) * (N & -N) < 16 ? sizeof(T) * (N & -N) : 16) VectorOf { T at[N]; };

template <int N, class T> INLINE void load(T* values, const T* from) {
  const VectorOf<T, N> vector = *(const VectorOf<T, N>*)from;
  EACH_ELEMENT(N) values[l] = vector.at[l];
}

template <int N, class T> INLINE void store(T* to, const T* values) {
  VectorOf<T, N> vector;
  EACH_ELEMENT(N) vector.at[l] = values[l];
  *(VectorOf<T, N>*)to = vector;
}

INLINE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// The thread's index, as a value that the compiler cannot know to have met before.
template <int THREADS> INLINE int32 thread_anew() {
  int32 thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  __builtin_assume((uint32)thread < THREADS);
  return thread;
}

template <class To, class From> INLINE To bitcast(From x) {
  To y;
  memcpy(&y, &x, sizeof(To));
  return y;
}

INLINE float from_bfloat16(bfloat16 x) { return bitcast<float>((uint32)x << 16); }

INLINE float from_float16(float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}

INLINE float16 to_float16(float x) {
  float16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}

// These give NaN if either operand is NaN.
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

// Hides that a short integer comes from a vector. NVRTC 13 would add packed bytes as they lie, and
// then lose the sign of a sum.
template <class T> INLINE T opaque(T x) {
  int32 word = x;
  asm("" : "+r"(word));
  return word;
}

#if __CUDA_ARCH__ >= 800
INLINE bfloat16 to_bfloat16(float x) {
  bfloat16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}

template <> INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <> INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
INLINE bfloat16 to_bfloat16(float x) {
  const uint32 bits = bitcast<uint32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#endif

// For kernels with too many sines to inline.
template <class T> __device__ __noinline__ T called_sin(T x) { return sin(x); }
template <class T> __device__ __noinline__ T called_cos(T x) { return cos(x); }
template <class T> __device__ __noinline__ T called_tan(T x) { return tan(x); }

// NaN for a divisor that `divide` cannot take the quick way.
INLINE float reciprocalf(float x) {
  return x >= 0x1p-60f && x <= 0x1p60f ? 1 / x : bitcast<float>(0x7fc00000);
}

__device__ __noinline__ float called_divide(float x, float divisor) { return x / divisor; }

// Away from the ends of the range, a product with the reciprocal and one correction round a
// quotient correctly. N quotients share the test of that range.
template <int N> INLINE VectorOf<float, N> divide(
    const float (&x)[N], const float (&divisors)[N], const float (&reciprocals)[N]) {
  VectorOf<float, N> y;
  float zero = 0;  // or NaN, if any quotient is not finite
  uint32 smallest = ~0u;  // twice the bits, less one: which drops the sign, and puts zeros last
  EACH_ELEMENT(N) {
    const float near = x[l] * reciprocals[l];
    y.at[l] = fmaf(-fmaf(near, divisors[l], -x[l]), reciprocals[l], near);
    zero = fmaf(y.at[l], 0, zero);
    smallest = minimum(smallest, 2 * bitcast<uint32>(x[l]) - 1);
  }
  if (zero != 0) {
    EACH_ELEMENT(N) y.at[l] = called_divide(x[l], divisors[l]);
  } else if (smallest < 2 * bitcast<uint32>(0x1p-60f)) {
    // Tiny numbers are common where a field decays, and their plain division is many times slower.
    // In float64 nothing underflows, and two corrections make a tie exact.
    EACH_ELEMENT(N) {
      const double wide = x[l], reciprocal = reciprocals[l], divisor = divisors[l];
      double near = wide * reciprocal;
      near = fma(-fma(near, divisor, -wide), reciprocal, near);
      y.at[l] = fma(-fma(near, divisor, -wide), reciprocal, near);
    }
  }
  return y;
}

template <int BLOCK> INLINE uint64* shared_words() {
  __shared__ uint64 words[BLOCK];
  return words;
}

// All-reduce: combines x over COUNT threads, STEP apart, in a block of BLOCK. All are powers of 2.
// Every thread of the block must call this, and each gets the result of its own group.
template <int COUNT, int STEP, int BLOCK, class T, class Op> INLINE T combine(T x, Op op) {
  constexpr int END = COUNT * STEP, FAR = STEP < 32 ? 32 : STEP;
#pragma unroll
  for (int distance = STEP; distance < END && distance < 32; distance *= 2)
    x = op(x, (T)__shfl_xor_sync(~0u, x, distance));
  if constexpr (END > FAR) {
    T* parts = (T*)shared_words<BLOCK>();
    const int first = threadIdx.x & ~(END - FAR);
    __syncthreads();
    if constexpr (STEP == 1) {
      if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
      __syncthreads();
      return combine<END / 32, 1, BLOCK>(parts[first / 32 + threadIdx.x % (END / 32)], op);
    } else {
      parts[threadIdx.x] = x;
      __syncthreads();
      x = parts[first];
#pragma unroll
      for (int offset = FAR; offset < END; offset += FAR) x = op(x, parts[first + offset]);
    }
  }
  return x;
}

// The arrivals of all the blocks add up to 2^31, so the counter's top bit flips with the last one.
INLINE void grid_barrier(uint32* counter) {
  __syncthreads();
  if (threadIdx.x == 0) {
    const uint32 arrival = blockIdx.x == 0 ? 0x80000000 - (gridDim.x - 1) : 1;
    uint32 before, now;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(counter), "r"(arrival) : "memory");
    do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
    while ((int32)(before ^ now) >= 0);
  }
  __syncthreads();
}

// *place = op(*place, x) atomically, by compare-and-swap on the word that holds the element.
template <class Word, class T, class Op> INLINE void atomic_update(T* place, T x, Op op) {
  const int shift = (uint64)place % sizeof(Word) * 8;
  Word* word = (Word*)((char*)place - shift / 8);
  const Word mask = ~(Word)0 >> 8 * (sizeof(Word) - sizeof(T)) << shift;
  for (Word seen = *(volatile Word*)word;;) {
    const T value = op(bitcast<T>(seen >> shift), x);
    Word bits = 0;
    memcpy(&bits, &value, sizeof(T));
    const Word expected = seen;
    seen = atomicCAS(word, expected, (expected & ~mask) | bits << shift);
    if (seen == expected) return;
  }
}

// Atomic float32 sums in global memory flush subnormal numbers. Beside a term this great, they are
// lost in rounding anyway, and none can result.
INLINE bool hides_subnormals(float x) { return !(fabsf(x) < 0x1p-100f); }

INLINE void add_atomically(float* to, float x) {
  if (hides_subnormals(x)) atomicAdd(to, x);
  else if (x != 0) atomic_update<uint32>(to, x, [](float a, float b) { return a + b; });
}

template <int N> INLINE void add_atomically(float* to, VectorOf<float, N> vector) {
  static_assert(N == 4);
  const float* values = vector.at;
  bool at_once = true;
  EACH_ELEMENT(N) at_once &= hides_subnormals(values[l]);
  if (at_once) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
  } else {
    EACH_ELEMENT(N) add_atomically(to + l, values[l]);
  }
}
"""

# The kernels of the runtime itself.
SUPPORT = r"""
extern "C" __device__ void cudaGraphSetConditional(uint64 handle, uint32 value);

extern "C" __global__ void set_condition(uint64 handle, uint64 value) {
  cudaGraphSetConditional(handle, value);
}

extern "C" __global__ void set_by_flag(uint64 handle, uint64 flag) {
  cudaGraphSetConditional(handle, *(const bool*)resolved(flag));
}

extern "C" __global__ void set_by_index(uint64 handle, uint64 index) {
  cudaGraphSetConditional(handle, *(const int32*)resolved(index));
}

// Thread k keeps the counter of the k-th unrolled iteration. Counters are 16 bytes apart.
extern "C" __global__ void set_counters(int64* counters, int64 first) {
  counters[2 * threadIdx.x] = first + threadIdx.x;
}

extern "C" __global__ void advance_counters(uint64 handle, int64* counters, int64 end) {
  const int64 next = counters[2 * threadIdx.x] += blockDim.x;
  if (threadIdx.x == 0) cudaGraphSetConditional(handle, next < end);
}

extern "C" __global__ void write_table(
    uint64* table, const __grid_constant__ Slots<MAX_WORDS> words) {
  table[threadIdx.x] = words.at[threadIdx.x];
}

// Each blockIdx.y has three words: where to, where from, and how many bytes.
extern "C" __global__ void copy(const __grid_constant__ Slots<MAX_WORDS> slots) {
  char* to = (char*)resolved(slots.at[3 * blockIdx.y]);
  const char* from = (const char*)resolved(slots.at[3 * blockIdx.y + 1]);
  const int64 size = slots.at[3 * blockIdx.y + 2], thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (int64 k = thread; k < size / 16; k += gridDim.x * blockDim.x)
    ((int4*)to)[k] = ((const int4*)from)[k];
  if (thread < size % 16) to[size - 1 - thread] = from[size - 1 - thread];
}
"""
