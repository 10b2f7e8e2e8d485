constexpr int STEPS = HEIGHT < WIDTH ? HEIGHT : WIDTH;

// The first of the rows from j on whose entry in column j is largest, by LAPACK's measure.
INLINE int pivot_row(Matrix a, int j) {
  Real largest = -1;
  int best = j;
  BY_LANES(i, j, HEIGHT) {
    const Real size = fabs(real(a(i, j))) + fabs(imag(a(i, j)));
    if (size > largest) largest = size, best = i;
  }
  best = largest == largest_of(largest) ? best : HEIGHT;
  return combine<32, 1, 32>(best, [](int x, int y) { return minimum(x, y); });
}

// Gives L and U in one matrix, the row swaps, and the permutation that they make.
KERNEL(lu, THREADS, 4) {
  Number* const result = BUFFER(Number, 1, blockIdx.x, ELEMENTS);
  const Matrix a = working_copy(BUFFER(const Number, 0, blockIdx.x, ELEMENTS), result);
  __shared__ int pivots[STEPS];
  for (int j = 0; j < STEPS; ++j) {
    if (WARP == 0) {
      const int best = pivot_row(a, j);
      __syncwarp();
      if (LANE == 0) pivots[j] = best;
      if (best != j) BY_LANES(k, 0, WIDTH) {
        const Number displaced = a(j, k);
        a(j, k) = a(best, k), a(best, k) = displaced;
      }
    }
    __syncthreads();
    const Number pivot = larger_part(a(j, j)) == 0 ? Number(1) : a(j, j);
    BY_WARPS(i, j + 1, HEIGHT) {
      const Number factor = a(i, j) / pivot;
      __syncwarp();
      BY_LANES(k, j, WIDTH) a(i, k) = k == j ? factor : a(i, k) - factor * a(j, k);
    }
    __syncthreads();
  }
  write_back(a, result);
  BY_THREADS(j, STEPS) BUFFER(int, 2, blockIdx.x, STEPS)[j] = pivots[j];
  BY_THREADS(i, HEIGHT) {
    int origin = i;
    for (int j = STEPS - 1; j >= 0; --j)
      origin = origin == j ? pivots[j] : origin == pivots[j] ? j : origin;
    BUFFER(int, 3, blockIdx.x, HEIGHT)[i] = origin;
  }
}
