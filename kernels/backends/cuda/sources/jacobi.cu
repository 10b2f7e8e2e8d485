// Jacobi's method: plane rotations, until the matrix is diagonal or its columns are orthogonal.
// The matrices are of order SIZE, padded with zeros to the even WIDTH. Each kernel gives the values
// and, with VECTORS, the product of its rotations. Failure gives NaN.

constexpr int PAIRS = WIDTH / 2, ROUNDS = WIDTH - 1, MOST_SWEEPS = 60;

// A tournament: each index meets every other in one sweep of rounds.
struct Pair {
  int p, q;
  INLINE Pair(int round, int k) {
    p = round + k - (round + k < ROUNDS ? 0 : ROUNDS);
    q = k == 0 ? ROUNDS : round - k + (round < k ? ROUNDS : 0);
  }
};

// The cosine is kept as its distance from 1, or else small rotations would all stretch a little.
struct Rotation {
  Number sine;
  Real versine, shift;

  INLINE void apply(Number& x, Number& y) const {
    const Number first = x, second = y;
    x = first - (first * versine + conjugate(sine) * second);
    y = second + (sine * first - second * versine);
  }

  INLINE void apply(Matrix a, Pair rows) const { BY_LANES(k, 0, SIZE) apply(a(rows.p, k), a(rows.q, k)); }
  INLINE Rotation conjugated() const { return {conjugate(sine), versine, shift}; }
};

// Makes [[first, off], [conj(off), second]] diagonal. `shift` moves from the first to the second.
INLINE Rotation diagonalizing(Real first, Real second, Number off) {
  const Real size = magnitude(off), half_gap = (second - first) / 2;
  const Real tangent = copysign(size, half_gap) / (fabs(half_gap) + hypot(half_gap, size));
  const Real cosine = rsqrt(1 + tangent * tangent), sine = tangent * cosine;
  return {off / size * sine, sine * sine / (1 + cosine), tangent * size};
}

struct Problem {
  const Matrix a{(Number*)on_chip}, basis{(Number*)on_chip + WIDTH * PITCH};  // a vector to a row
  Real scale;
  bool is_sound;

  template <class Entry> INLINE Problem(Entry entry) {
    Real largest = 0;
    BY_THREADS(k, WIDTH * WIDTH) {
      const int i = k / WIDTH, j = k % WIDTH;
      a(i, j) = i < SIZE && j < SIZE ? entry(i, j) : Number(0);
      largest = maximum(largest, larger_part(a(i, j)));
      if (VECTORS) basis(i, j) = i == j;
    }
    largest = largest_of<THREADS>(largest);
    scale = scale_for(largest), is_sound = isfinite(largest);
    BY_THREADS(k, WIDTH * WIDTH) a(k / WIDTH, k % WIDTH) = a(k / WIDTH, k % WIDTH) * scale;
    __syncthreads();
  }

  // `play(round)` says whether this thread has seen a rotation.
  template <class Play> INLINE void converge(Play play) {
    for (int sweep = 0; is_sound; is_sound = ++sweep < MOST_SWEEPS) {
      bool has_moved = false;
      for (int round = 0; round < ROUNDS; ++round) {
        has_moved |= play(round);
        __syncthreads();
      }
      if (!__syncthreads_or(has_moved)) return;
    }
  }

  // `value(i)` is called by a whole warp. A `direction` of 1 sorts upward, and -1 downward.
  template <class Value> INLINE void finish(Value value, Real direction, Real* values, Number* vectors) {
    __shared__ Real keys[SIZE];
    BY_WARPS(i, 0, SIZE) {
      const Real key = is_sound ? direction * value(i) : i;
      if (LANE == 0) keys[i] = key;
    }
    __syncthreads();
    BY_WARPS(i, 0, SIZE) {
      Real before = 0;
      BY_LANES(j, 0, SIZE) before += keys[j] < keys[i] || (keys[j] == keys[i] && j < i);
      const int place = warp_sum(before);
      if (LANE == 0) values[place] = is_sound ? direction * keys[i] / scale : not_a_number();
      if (VECTORS) BY_LANES(k, 0, SIZE) vectors[k * SIZE + place] = is_sound ? basis(i, k) : Number(not_a_number());
    }
  }
};

#define RESULTS BUFFER(Real, 1, blockIdx.x, SIZE), BUFFER(Number, 1 + VECTORS, blockIdx.x, SIZE * SIZE)

#if !ONE_SIDED
// Eigenvalues, from the lower triangle.
KERNEL(jacobi, THREADS, 2 + VECTORS) {
  const Number* const given = BUFFER(const Number, 0, blockIdx.x, SIZE * SIZE);
  Problem problem([&](int i, int j) {
    return i == j ? Number(real(given[i * SIZE + j])) : i > j ? given[i * SIZE + j] : conjugate(given[j * SIZE + i]);
  });
  const Matrix a = problem.a;
  __shared__ Rotation rotations[PAIRS];
  problem.converge([&](int round) {
    bool moves = false;
    if (threadIdx.x < PAIRS) {
      const auto [p, q] = Pair(round, threadIdx.x);
      const Real first = real(a(p, p)), second = real(a(q, q));
      // Judged beside its own diagonal, so that small eigenvalues of graded matrices are right too.
      moves = magnitude(a(p, q)) > EPSILON * maximum(sqrt(fabs(first * second)), EPSILON);
      const Rotation rotation = moves ? diagonalizing(first, second, a(p, q)) : Rotation{0, 0, 0};
      if (moves) a(p, p) = first - rotation.shift, a(q, q) = second + rotation.shift, a(p, q) = a(q, p) = 0;
      rotations[threadIdx.x] = rotation;
    }
    if (!__syncthreads_or(moves)) return false;
    // Each thread rotates a block of four from both sides, and mirrors it. These are all the blocks
    // on one side of the diagonal, once each.
    BY_THREADS(k, PAIRS * (PAIRS - 1) / 2) {
      const int one = k % PAIRS, other = (one + 1 + k / PAIRS) % PAIRS;
      const Pair rows(round, one), columns(round, other);
      const int i[] = {rows.p, rows.q}, j[] = {columns.p, columns.q};
      Number block[4];
      EACH_ELEMENT(4) block[l] = a(i[l / 2], j[l % 2]);
      EACH_ELEMENT(2) rotations[other].apply(block[2 * l], block[2 * l + 1]);
      EACH_ELEMENT(2) rotations[one].conjugated().apply(block[l], block[2 + l]);
      EACH_ELEMENT(4) a(i[l / 2], j[l % 2]) = block[l], a(j[l % 2], i[l / 2]) = conjugate(block[l]);
    }
    if (VECTORS) BY_WARPS(k, 0, PAIRS) Rotation(rotations[k]).apply(problem.basis, Pair(round, k));
    return true;
  });
  problem.finish([&](int i) { return real(a(i, i)); }, 1, RESULTS);
}
#else
// Singular values, and the right singular vectors.
KERNEL(jacobi, THREADS, 2 + VECTORS) {
  const Number* const given = BUFFER(const Number, 0, blockIdx.x, SIZE * SIZE);
  Problem problem([&](int i, int j) { return given[j * SIZE + i]; });
  const Matrix a = problem.a;
  const Real tolerance = EPSILON * (2 + sqrt((Real)SIZE));
  problem.converge([&](int round) {
    bool has_moved = false;
    BY_WARPS(k, 0, PAIRS) {
      const Pair pair(round, k);
      Real first = 0, second = 0;
      Number off = 0;
      BY_LANES(i, 0, SIZE) {
        const Number x = a(pair.p, i), y = a(pair.q, i);
        first += squared(x), second += squared(y), off = off + conjugate(x) * y;
      }
      first = warp_sum(first), second = warp_sum(second), off = warp_sum(off);
      // The rounding errors in a dependent column can shrink for ever, and never be orthogonal.
      if (minimum(first, second) < EPSILON * EPSILON * EPSILON * EPSILON) continue;
      if (magnitude(off) <= tolerance * sqrt(first) * sqrt(second)) continue;
      const Rotation rotation = diagonalizing(first, second, off);
      rotation.apply(a, pair);
      if (VECTORS) rotation.apply(problem.basis, pair);
      has_moved = true;
    }
    return has_moved;
  });
  const auto length = [&](int row) {
    Real largest = 0, sum = 0;
    BY_LANES(i, 0, SIZE) largest = maximum(largest, larger_part(a(row, i)));
    const Real scale = scale_for(largest_of(largest));
    BY_LANES(i, 0, SIZE) sum += squared(a(row, i) * scale);
    return sqrt(warp_sum(sum)) / scale;
  };
  problem.finish(length, -1, RESULTS);
}
#endif
