// partial[share, column, feature] = the sum of patches[row, column] * output[row, feature] over one
// share of the rows. A stage is 64 rows: a square of patches for each warpgroup, then those of
// `output`.

constexpr int COLUMN_BLOCKS = (DEPTH + 64 * WARPGROUPS - 1) / (64 * WARPGROUPS);
constexpr int ROW_TILES = (ROWS + 63) / 64;

#if HAS_WGMMA && !IS_HALF
// wgmma needs a right operand of 32-bit elements transposed, so it is copied word by word,
// with each 8 rows in the order that `factor` gives them: the even ones, then the odd.
template <class Find> INLINE void copy_right(int tile, Find source) {
  const int word = threadIdx.x % 4;
  EACH(pass, 64 * 64 / SHARERS) {
    const int column = (threadIdx.x / 4 + pass * SHARERS / 4) % 64, chunk = pass * SHARERS / 256;
    const Source from = source(chunk / 2 * 8 + chunk % 2 + 2 * word, column);
    start_word_copy(chunk_place(tile, column, chunk) + 4 * word, from.address, from.exists);
  }
}

INLINE void add_right(Square& c, const Factor& a, int b) {
  pin(c.at);
  begin_mmas();
  EACH(k, Factor::STEPS) warpgroup_mma(c.at, a.at + 4 * k, chunk_place(b, 0, 2 * k));
  commit_mmas();
}
#else
#define copy_right copy_tile<64, SHARERS>
#define add_right add_matmul<FEATURES>
#endif

KERNEL(convolution_kernel_gradient, BOUNDS, BUFFERS) {
  const int warpgroup = own_warpgroup();
  const int first_column = (blockIdx.x % COLUMN_BLOCKS * WARPGROUPS + warpgroup) * 64;
  const int number = blockIdx.x / COLUMN_BLOCKS;
  const int first_feature = number % FEATURE_BLOCKS * SQUARES * 64;
  const int group = number / FEATURE_BLOCKS % GROUPS, share = number / (FEATURE_BLOCKS * GROUPS);
  const auto tile = [](int stage, int i) {
    return (stage * (WARPGROUPS + SQUARES) + i) * SQUARE_BYTES;
  };
  const auto input = READ(Input);
  const auto output = READ(Output);

  Square sums[SQUARES] = {};
  pipeline((ROW_TILES - share + SHARES - 1) / SHARES, [&](int step, int stage) {
    const int top = 64 * (step * SHARES + share);
    copy_tile<64, 128>(tile(stage, warpgroup), [&](int row, int column) {
      return patch_source(input, group, top + row, first_column + column);
    });
    if (WARPGROUPS > 2 && warpgroup >= 2) return;
    EACH(j, SQUARES) copy_right(tile(stage, WARPGROUPS + j), [&](int row, int feature) {
      row += top, feature += first_feature + 64 * j;
      return Source{output(0, row, group, feature), row < ROWS && feature < FEATURES};
    });
  }, [&](int step, int stage) {
    const Factor patches = transposed_factor(tile(stage, warpgroup));
    EACH(j, SQUARES) add_right(sums[j], patches, tile(stage, WARPGROUPS + j));
    EACH(j, SQUARES) finish(sums[j]);
  });

  const auto partial = WRITE(Partial);
  EACH(j, SQUARES) EACH(pair, 16) {
    const int column = first_column + Square::row(2 * pair);
    const int feature = first_feature + 64 * j + Square::column(2 * pair);
    if (column < DEPTH && feature < FEATURES)
      store<2>(partial(share, column, group, feature), sums[j].at + 2 * pair);
  }
}
