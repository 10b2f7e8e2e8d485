// d_value = weights^T d_output and d_key = scale * d_scores^T query, over all the heads of a group.
// Scores are computed transposed, so that they are left operands as they stand. Shared memory holds
// each warpgroup's keys and values, then each stage's queries and output cotangents, then each
// stage's statistics.

constexpr int STATISTICS_BYTES = 3 * 64 * sizeof(float);

INLINE int stage_tile(int stage) { return 2 * (WARPGROUPS + stage) * TILE_BYTES; }
INLINE int stage_statistics(int stage) { return stage_tile(STAGES) + stage * STATISTICS_BYTES; }

KERNEL(attention_key_gradient, BOUNDS, BUFFERS) {
  const Assignment<(KEYS + 64 * WARPGROUPS - 1) / (64 * WARPGROUPS), HEADS / GROUP> block;
  const int batch = block.batch, block_first = block.rank * 64 * WARPGROUPS;
  const int first = block_first + 64 * own_warpgroup();
  const int keys = 2 * own_warpgroup() * TILE_BYTES, values = keys + TILE_BYTES;
  const Scoring scoring = SCORING(batch);
  copy_rows<128>(keys, READ(Key), batch, block.head, first, scoring.keys);
  copy_rows<128>(values, READ(Value), batch, block.head, first, scoring.keys);

  const auto query = READ(Query);
  const auto d_output = READ(DOutput);
  const auto statistics = READ(Statistics);
  const Span span(block_first - RIGHT, block_first + 64 * WARPGROUPS - 1 + LEFT, QUERIES);
  const auto head = [&](int step) { return block.head * GROUP + step % GROUP; };
  const auto top = [&](int step) { return 64 * (span.first + step / GROUP); };

  Square d_key[SQUARES] = {}, d_value[SQUARES] = {};
  pipeline(block_first < scoring.keys ? span.count * GROUP : 0, [&](int step, int stage) {
    const int tile = stage_tile(stage), chunk = threadIdx.x;
    copy_rows<THREADS>(tile, query, batch, head(step), top(step), QUERIES);
    copy_rows<THREADS>(tile + TILE_BYTES, d_output, batch, head(step), top(step), QUERIES);
    const float* saved = statistics(batch, head(step), top(step) / 64, 4 * chunk);
    if (16 * chunk < STATISTICS_BYTES)
      start_copy(stage_statistics(stage) + 16 * chunk, saved, true);
  }, [&](int step, int stage) {
    if (WARPGROUPS > 1 && !scoring.meets(top(step), first)) return;
    const int queries = stage_tile(stage), d_outputs = queries + TILE_BYTES;
    const auto saved = [&](int kind, int i) {
      const int place = stage_statistics(stage) + 4 * (64 * kind + Square::column(i - i % 2));
      return VectorOf<float, 2>(shared<VectorOf<float, 2>>(place)).at[i % 2];
    };
    Square x, d_weights;
    matmul_transposed<WIDTH>(x, keys, queries);
    matmul_transposed<WIDTH>(d_weights, values, d_outputs);
    finish<1>(x);
    scoring.apply<true>(x, head(step), top(step), first);
    EACH(i, 32) x.at[i] = weight(x.at[i], {saved(0, i), saved(1, i)});
    finish(d_weights);
    EACH(i, 32) d_weights.at[i] = x.at[i] * (d_weights.at[i] - saved(2, i));
    const Factor weights = factor(x), d_scores = factor(d_weights);
    add_matmuls(d_value, weights, d_outputs, block.first_column);
    add_matmuls(d_key, d_scores, queries, block.first_column);
    EACH(j, SQUARES) finish(d_value[j]), finish(d_key[j]);
  });

  EACH(j, SQUARES) EACH(i, 32) d_key[j].at[i] *= SCALE;
  store_rows(d_key, keys, WRITE(DKey), batch, block.head, first, KEYS, block.first_column);
  store_rows(d_value, values, WRITE(DValue), batch, block.head, first, KEYS, block.first_column);
}
