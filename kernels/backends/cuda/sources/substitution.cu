constexpr int SHARES = (COLUMNS + WARPS - 1) / WARPS, HELD = (HEIGHT + 31) / 32;

// An upper triangle is a lower one with its rows and columns in reverse.
INLINE int mirrored(int i) { return LOWER != TRANSPOSED ? i : HEIGHT - 1 - i; }

// Solves a triangular system. A warp holds one column of the solution in its registers.
KERNEL(substitution, THREADS, 3) {
  const int matrix = blockIdx.x / SHARES, column = blockIdx.x % SHARES * WARPS + WARP;
  Number* const given = BUFFER(Number, 0, matrix, ELEMENTS);
  const Matrix a = ON_CHIP ? working_copy(given, nullptr) : Matrix{given};
  const auto entry = [&](int i, int j) {
    return TRANSPOSED ? a(mirrored(j), mirrored(i)) : a(mirrored(i), mirrored(j));
  };
  if (column >= COLUMNS) return;
  const Number* const b = BUFFER(const Number, 1, matrix, HEIGHT * COLUMNS) + column;
  Number* const result = BUFFER(Number, 2, matrix, HEIGHT * COLUMNS) + column;
  Number x[HELD];
  EACH_ELEMENT(HELD) x[l] = 32 * l + LANE < HEIGHT ? b[mirrored(32 * l + LANE) * COLUMNS] : Number(0);
#pragma unroll
  for (int held = 0; held < HELD; ++held) {
#pragma unroll 2
    for (int j = 32 * held; j < minimum(32 * held + 32, HEIGHT); ++j) {
      Number solved = from_lane(x[held], j % 32);
      if (!UNIT_DIAGONAL) solved = solved / entry(j, j);
      EACH_ELEMENT(HELD) {
        const int i = 32 * l + LANE;
        if (l >= held && i >= j && i < HEIGHT) x[l] = i == j ? solved : x[l] - entry(i, j) * solved;
      }
    }
  }
  EACH_ELEMENT(HELD) if (32 * l + LANE < HEIGHT) result[mirrored(32 * l + LANE) * COLUMNS] = x[l];
}
