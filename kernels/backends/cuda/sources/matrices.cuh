// What the kernels that give a block to each matrix share. They work on elements of type Number.

typedef REAL Real;
constexpr bool IS_SINGLE = sizeof(Real) == 4;
constexpr Real EPSILON = IS_SINGLE ? 0x1p-24 : 0x1p-53;
constexpr int THREADS = 32 * WARPS;

#define LANE ((int)threadIdx.x % 32)
#define WARP ((int)threadIdx.x / 32)
// An index always goes to the same warp or lane, so none waits for what it wrote itself.
#define BY_WARPS(i, first, end) for (int i = (first) + ((WARP - (first)) & (WARPS - 1)); i < (end); i += WARPS)
#define BY_LANES(i, first, end) for (int i = (first) + ((LANE - (first)) & 31); i < (end); i += 32)
#define BY_THREADS(i, end) for (int i = threadIdx.x; i < (end); i += THREADS)

// Not SLOT, whose restricted pointers would promise that no other thread writes there.
#define BUFFER(type, k, item, size) ((type*)resolved(slots.at[k]) + (int64)(item) * (size))

struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
  Complex() = default;
  INLINE Complex(Real re, Real im = 0) : re(re), im(im) {}
};

INLINE Real real(Real x) { return x; }
INLINE Real imag(Real x) { return 0; }
INLINE Real conjugate(Real x) { return x; }
INLINE Real magnitude(Real x) { return fabs(x); }
INLINE Real real(Complex z) { return z.re; }
INLINE Real imag(Complex z) { return z.im; }
INLINE Complex conjugate(Complex z) { return {z.re, -z.im}; }
INLINE Real magnitude(Complex z) { return hypot(z.re, z.im); }
INLINE Complex operator+(Complex z, Complex w) { return {z.re + w.re, z.im + w.im}; }
INLINE Complex operator-(Complex z, Complex w) { return {z.re - w.re, z.im - w.im}; }
INLINE Complex operator*(Complex z, Real x) { return {z.re * x, z.im * x}; }
INLINE Complex operator/(Complex z, Real x) { return {z.re / x, z.im / x}; }

INLINE Complex operator*(Complex z, Complex w) {
  return {z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re};
}

INLINE Complex operator/(Complex z, Complex w) {
  const Real size = maximum(fabs(w.re), fabs(w.im));
  const Complex unit = w / size;
  return z / size * conjugate(unit) / real(unit * conjugate(unit));
}

typedef NUMBER Number;

INLINE Real not_a_number() { return bitcast<float>(0x7fc00000); }
INLINE Real squared(Number x) { return real(x * conjugate(x)); }
INLINE Real larger_part(Number x) { return maximum(fabs(real(x)), fabs(imag(x))); }

// The power of two that brings `largest` nearest to 1.
INLINE Real scale_for(Real largest) {
  constexpr int MOST = IS_SINGLE ? 126 : 1022;
  return ldexp((Real)1, -maximum(-MOST, minimum(ilogb(largest), MOST)));
}

INLINE Real from_lane(Real x, int lane) { return __shfl_sync(~0u, x, lane); }
INLINE Complex from_lane(Complex z, int lane) { return {from_lane(z.re, lane), from_lane(z.im, lane)}; }
INLINE Real warp_sum(Real x) { return combine<32, 1, 32>(x, [](Real a, Real b) { return a + b; }); }
INLINE Complex warp_sum(Complex z) { return {warp_sum(z.re), warp_sum(z.im)}; }

template <int COUNT = 32> INLINE Real largest_of(Real x) {
  return combine<COUNT, 1, THREADS>(x, [](Real a, Real b) { return maximum(a, b); });
}

// With an odd pitch, reading a column has no shared-memory bank conflicts.
constexpr int PITCH = ON_CHIP ? WIDTH | 1 : WIDTH, ELEMENTS = HEIGHT * WIDTH;
extern __shared__ Complex on_chip[];

struct Matrix {
  Number* start;
  INLINE Number& operator()(int row, int column) const { return start[row * PITCH + column]; }
};

// The copy of `source` that the block works on: in shared memory, or else where its result goes.
INLINE Matrix working_copy(const Number* source, Number* result) {
  const Matrix a{ON_CHIP ? (Number*)on_chip : result};
  BY_THREADS(k, ELEMENTS) a(k / WIDTH, k % WIDTH) = source[k];
  __syncthreads();
  return a;
}

INLINE void write_back(Matrix a, Number* result) {
  __syncthreads();
  if (ON_CHIP) BY_THREADS(k, ELEMENTS) result[k] = a(k / WIDTH, k % WIDTH);
}
