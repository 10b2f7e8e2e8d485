// What the three attention kernels share. In each, a warpgroup owns 64 queries or keys of one head,
// and the tiles of the other kind stream past it. Only `DBias` is added to by several blocks.

constexpr int COLUMNS = (WIDTH + 63) / 64 * 64, TILE_BYTES = COLUMNS / 64 * SQUARE_BYTES;
constexpr int SLICES = COLUMNS / 64 / SQUARES;  // blocks that share the columns of a wide result
constexpr int QUERY_TILES = (QUERIES + 63) / 64;
constexpr float LOG2_E = 1.4426950408889634f, UNIT = FOLDS_SCALE ? SCALE : 1;
#define INFINITE bitcast<float>(0x7f800000)

// The heads of a section stay in the cache together. Within it, the lowest ranks start first.
template <int RANKS, int HEAD_COUNT> struct Assignment {
  int batch, head, rank, first_column;
  INLINE Assignment() {
    const int number = blockIdx.x / SLICES;
    const int pair = number / (SECTION * RANKS) * SECTION + number % SECTION;
    batch = pair / HEAD_COUNT, head = pair % HEAD_COUNT, rank = number / SECTION % RANKS;
    first_column = blockIdx.x % SLICES * SQUARES * 64;
  }
};

// The tiles that hold positions `low` to `high`, of those under `end`.
struct Span {
  int first, count;
  INLINE Span(int low, int high, int end) {
    low = max(low, 0), high = min(high, end - 1);
    first = low / 64, count = low <= high ? high / 64 - first + 1 : 0;
  }
};

template <int COPIERS, class Array>
INLINE void copy_rows(int tile, Array x, int batch, int head, int top, int end) {
  const Element* start = x(batch, top, head, 0);
  copy_tile<COLUMNS, COPIERS>(tile, [&](int row, int column) {
    const bool exists = row < end - top && (WIDTH == COLUMNS || column < WIDTH);
    return Source{start + (x(0, row, 0, column) - x(0, 0, 0, 0)), exists};
  });
}

template <class Array> INLINE void store_rows(
    Square* x, int tile, Array to, int batch, int head, int top, int end, int first_column) {
  EACH(j, SQUARES) store_square(x[j], tile, [&](int row, int column) {
    column += first_column + 64 * j;
    return top + row < end && column < WIDTH ? to(batch, top + row, head, column) : nullptr;
  });
}

// sums += a times the columns of `tile` from `first_column`.
INLINE void add_matmuls(Square* sums, const Factor& a, int tile, int first_column) {
  EACH(j, SQUARES) add_matmul<WIDTH>(sums[j], a, tile + (first_column / 64 + j) * SQUARE_BYTES);
}

// Converts dot products of queries and keys into scores, with -inf for those that are hidden.
// They count in multiples of UNIT, which saves an instruction for each.
struct Scoring {
  Bias bias;
  Mask mask;
  int batch, keys;

  INLINE bool meets(int top, int first) const {
    return top < QUERIES && first < keys && first + 63 >= top - LEFT && first <= top + 63 + RIGHT;
  }

  template <bool TRANSPOSED> INLINE void apply(Square& x, int head, int top, int first) const {
    const auto query = [&](int i) { return top + (TRANSPOSED ? x.column(i) : x.row(i)); };
    const auto key = [&](int i) { return first + (TRANSPOSED ? x.row(i) : x.column(i)); };
    const auto read = [&](auto array, int i) {
      const int row = QUERIES % 64 ? min(query(i), QUERIES - 1) : query(i);
      return *array(batch, head, row, KEYS % 64 ? min(key(i), KEYS - 1) : key(i));
    };
    if constexpr (!FOLDS_SCALE)
      EACH(i, 32) x.at[i] = __fmaf_rn(x.at[i], SCALE, HAS_BIAS ? WIDE_BIAS(read(bias, i)) : 0.f);
    if constexpr (HAS_MASK) EACH(i, 32) if (!read(mask, i)) x.at[i] = -INFINITE;
    if (first + 64 <= keys && first >= top + 63 - LEFT && first + 63 <= top + RIGHT) return;
    EACH(i, 32) {
      const int ahead = key(i) - query(i);
      const bool outside = (LEFT < QUERIES && ahead < -LEFT) || (RIGHT < KEYS && ahead > RIGHT);
      if (outside || ((HAS_LENGTHS || KEYS % 64) && key(i) >= keys)) x.at[i] = -INFINITE;
    }
  }
};
#define SCORING(batch) Scoring{READ(Bias), READ(Mask), batch, \
  HAS_LENGTHS ? max(0, min(*READ(Lengths)(0, 0, 0, batch), KEYS)) : KEYS}

// What `weight` subtracts from a query's scores: a shift in their own unit, so that huge ones
// cancel exactly, and then a logarithm to base 2.
struct Normalizer {
  float shift, logsum;
};

INLINE Normalizer normalizer(float shift, float logsum) {
  const float near = shift / UNIT;
  return {near, (logsum - __fmaf_rn(near, UNIT, -shift)) * LOG2_E};
}

INLINE float weight(float score, Normalizer by) {
  return quick_exp2(__fmaf_rn(score - by.shift, UNIT * LOG2_E, -by.logsum));
}

// The part of a kernel in which warpgroups own queries. Shared memory holds `OWNED` tiles for each
// warpgroup, then a tile of keys and one of values for each stage.
template <int OWNED>
struct QueryBlock : Assignment<(QUERY_TILES + WARPGROUPS - 1) / WARPGROUPS, HEADS> {
  // Later queries see more keys, so they start first.
  const int block_top =
      ((QUERY_TILES + WARPGROUPS - 1) / WARPGROUPS - 1 - this->rank) * WARPGROUPS * 64;
  const int top = block_top + 64 * own_warpgroup(), own_tile = own_warpgroup() * OWNED * TILE_BYTES;

  // Calls `use(key tile, value tile, first key)` for each tile that the warpgroup's queries see.
  template <class Use> INLINE void visit(Key key, Value value, const Scoring& scoring, Use use) {
    const Span span(block_top - LEFT, block_top + 64 * WARPGROUPS - 1 + RIGHT, scoring.keys);
    const auto tile = [](int stage) { return (WARPGROUPS * OWNED + 2 * stage) * TILE_BYTES; };
    const int batch = this->batch, head = this->head / GROUP;
    pipeline(span.count, [&](int step, int stage) {
      const int first = 64 * (span.first + step);
      copy_rows<THREADS>(tile(stage), key, batch, head, first, scoring.keys);
      copy_rows<THREADS>(tile(stage) + TILE_BYTES, value, batch, head, first, scoring.keys);
    }, [&](int step, int stage) {
      const int first = 64 * (span.first + step);
      if (WARPGROUPS == 1 || scoring.meets(top, first))
        use(tile(stage), tile(stage) + TILE_BYTES, first);
    });
  }
};
