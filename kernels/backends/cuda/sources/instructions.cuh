// The PTX instructions that tiled kernels use, one function each. They need compute capability 8.0.
// `Element` is the operands' type, and ELEMENT_NAME is how tensor cores spell it.

extern __shared__ __align__(1024) char shared_memory[];

// Places in shared memory are byte offsets.
template <class T> INLINE T& shared(int place) { return *(T*)(shared_memory + place); }
INLINE uint32 shared_address(int place) { return __cvta_generic_to_shared(shared_memory) + place; }

// Copies that go through the L1 cache share its lines. Others are faster past it.
#if COPIES_ARE_SCATTERED
#define COPY "cp.async.ca"
#else
#define COPY "cp.async.cg"
#endif

// Starts to copy 16 bytes, or to write zeros. Copies are awaited in the batches that they end.
INLINE void start_copy(int place, const void* from, bool exists) {
  asm volatile(COPY ".shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(place)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

INLINE void start_word_copy(int place, const void* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :: "r"(shared_address(place)), "l"(from), "r"(exists ? 4 : 0) : "memory");
}

INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#if HAS_WGMMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Four matrices of 8 rows by 16 bytes. Each lane names one row.
template <bool TRANSPOSED> INLINE void load_matrices(uint32* x, int place) {
#define LOAD(form) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) \
               : "r"(shared_address(place)) : "memory")
  if constexpr (TRANSPOSED) LOAD(".trans");
  else LOAD("");
}

#if IS_HALF
#define STEP_NAME "k16.f32." ELEMENT_NAME "." ELEMENT_NAME
#define WARP_STEP_NAME "k16.row.col.f32." ELEMENT_NAME "." ELEMENT_NAME
#define IF_HALF(text) text

INLINE uint32 rounded_pair(float low, float high) {
  uint32 pair;
  asm("cvt.rn." ELEMENT_NAME "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#else
#define STEP_NAME "k8.f32.tf32.tf32"
#define WARP_STEP_NAME "k8.row.col.f32.tf32.tf32"
#define IF_HALF(text) ""
#endif

// c[16, 8] += a[16, k] b[k, 8], for the k that fills 32 bytes, in the registers of one warp.
INLINE void warp_mma(float* c, const uint32* a, const uint32* b) {
  asm("mma.sync.aligned.m16n8" WARP_STEP_NAME ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#if HAS_WGMMA
// Compute capability 9.0 has wgmma: matmuls of 64 rows that a warpgroup starts, and that run in
// the background and read shared memory themselves.
#define FOUR(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS(c) FOUR(c, 0), FOUR(c, 4), FOUR(c, 8), FOUR(c, 12), \
                FOUR(c, 16), FOUR(c, 20), FOUR(c, 24), FOUR(c, 28)
#define WGMMA_OPCODE "wgmma.mma_async.sync.aligned.m64n64" STEP_NAME \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// Rows of 128 bytes, swizzled as `chunk_place` does, in groups of eight that are 1024 bytes apart.
INLINE uint64 descriptor(int place) {
  return 1ull << 62 | 64ull << 32 | (64u << 16) + (shared_address(0) >> 4) + (place >> 4);
}

// c[64, 64] (+)= a[64, k] b[64, k]^T
INLINE void warpgroup_mma(float* c, int a, int b, bool adds) {
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %34, 0; "
               WGMMA_OPCODE "%32, %33, adds, 1, 1" IF_HALF(", 0, 0") "; }"
               : SUMS(c) : "l"(descriptor(a)), "l"(descriptor(b)), "r"((int)adds));
}

// c[64, 64] += a[64, k] b[k, 64]. Only 16-bit elements can be read so: for others it is b[64, k]^T.
INLINE void warpgroup_mma(float* c, const uint32* a, int b) {
  asm volatile(WGMMA_OPCODE "{%32, %33, %34, %35}, %36, 1, 1, 1" IF_HALF(", 1") ";"
               : SUMS(c) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b)));
}

// Keeps the compiler from moving a use of these registers past this point.
INLINE void pin(float* c) { asm volatile("" : SUMS(c) :: "memory"); }

INLINE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void await_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}
#endif
