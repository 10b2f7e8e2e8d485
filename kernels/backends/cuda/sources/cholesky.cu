// The lower factor, from the lower triangle. If there is none, that triangle is all NaN.
KERNEL(cholesky, THREADS, 2) {
  Number* const result = BUFFER(Number, 1, blockIdx.x, ELEMENTS);
  const Matrix a = working_copy(BUFFER(const Number, 0, blockIdx.x, ELEMENTS), result);
  __shared__ Real roots[HEIGHT];
  bool definite = true;
  // Columns are divided by their roots at the end, so a step need not write the one that it reads.
  for (int j = 0; j < HEIGHT; ++j) {
    const Real pivot = real(a(j, j));
    definite &= pivot > 0;
    BY_WARPS(i, j + 1, HEIGHT) {
      const Number factor = a(i, j) / pivot;
      BY_LANES(k, j + 1, i + 1) a(i, k) = a(i, k) - factor * conjugate(a(k, j));
    }
    __syncthreads();
  }
  BY_THREADS(j, HEIGHT) roots[j] = sqrt(real(a(j, j)));
  __syncthreads();
  BY_THREADS(k, ELEMENTS) {
    const int i = k / WIDTH, j = k % WIDTH;
    const Number entry = i == j ? Number(roots[j]) : a(i, j) / roots[j];
    result[k] = i < j ? Number(0) : definite ? entry : Number(not_a_number());
  }
}
