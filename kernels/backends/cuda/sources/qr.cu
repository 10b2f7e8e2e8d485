// Householder's QR, with LAPACK's signs. Every matrix here is transposed: a column is a row.
constexpr int STEPS = HEIGHT < WIDTH ? HEIGHT : WIDTH;

// Replaces x from j on by R's diagonal entry and the rest of v, where v[j] is 1. Returns tau.
INLINE Number make_reflector(Number* x, int j) {
  Real largest = 0, rest = 0;
  BY_LANES(i, j + 1, WIDTH) largest = maximum(largest, larger_part(x[i]));
  largest = largest_of(largest);
  __syncwarp();
  const Number given = x[j];
  __syncwarp();
  if (largest == 0 && imag(given) == 0) return 0;
  const Real scale = scale_for(maximum(largest, larger_part(given)));
  BY_LANES(i, j + 1, WIDTH) rest += squared(x[i] * scale);
  const Number head = given * scale;
  const Real target = -copysign(sqrt(warp_sum(rest) + squared(head)), real(head));
  const Number weight = Number(1) / (head - target);
  BY_LANES(i, j, WIDTH) x[i] = i == j ? Number(target / scale) : x[i] * scale * weight;
  return (target - head) / target;
}

// x = (1 - tau v v^H) x.
INLINE void reflect(Number* x, const Number* v, Number tau, int j) {
  Number sum = 0;
  BY_LANES(i, j, WIDTH) sum = sum + (i == j ? x[i] : conjugate(v[i]) * x[i]);
  sum = tau * warp_sum(sum);
  BY_LANES(i, j, WIDTH) x[i] = x[i] - (i == j ? sum : v[i] * sum);
}

// Gives R with the reflectors below it, and the first INNER columns of Q.
KERNEL(qr, THREADS, 3) {
  Number* const result = BUFFER(Number, 1, blockIdx.x, ELEMENTS);
  const Matrix a = working_copy(BUFFER(const Number, 0, blockIdx.x, ELEMENTS), result);
  __shared__ Number taus[STEPS];
  for (int j = 0; j < STEPS; ++j) {
    if (WARP == j % WARPS) {
      const Number tau = make_reflector(&a(j, 0), j);
      if (LANE == 0) taus[j] = tau;
    }
    __syncthreads();
    BY_WARPS(column, j + 1, HEIGHT) reflect(&a(column, 0), &a(j, 0), conjugate(taus[j]), j);
  }
  write_back(a, result);
  BY_WARPS(column, 0, INNER) {
    Number* const q = BUFFER(Number, 2, (int64)blockIdx.x * INNER + column, WIDTH);
    BY_LANES(i, 0, WIDTH) q[i] = i == column;
    for (int j = minimum(column, STEPS - 1); j >= 0; --j) reflect(q, &a(j, 0), taus[j], j);
  }
}
