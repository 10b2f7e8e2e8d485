// d_query = scale * d_scores key, where d_scores = weights * (d_output value^T - term).
// Each query's normalizer and term also go to `Statistics`, in whole tiles, for the keys' kernel.

// One row of `output` times `d_output`, summed by the four threads that hold the row.
INLINE float row_term(const Element* output, const Element* d_output, bool exists) {
  float sum = 0;
  for (int column = lane() % 4 * CHUNK; exists && column < WIDTH; column += 4 * CHUNK) {
    Element a[CHUNK], b[CHUNK];
    load<CHUNK>(a, output + column);
    load<CHUNK>(b, d_output + column);
    EACH(i, CHUNK) sum += WIDE(a[i]) * WIDE(b[i]);
  }
  return row_sum(sum);
}

KERNEL(attention_query_gradient, BOUNDS, BUFFERS) {
  QueryBlock<2> block;
  const int batch = block.batch, head = block.head, top = block.top;
  const int queries = block.own_tile, d_outputs = queries + TILE_BYTES;
  const Scoring scoring = SCORING(batch);
  copy_rows<128>(queries, READ(Query), batch, head, top, QUERIES);
  copy_rows<128>(d_outputs, READ(DOutput), batch, head, top, QUERIES);

  Normalizer by[2];
  float term[2];
  EACH(h, 2) {
    const int within = Square::row(2 * h), row = top + within;
    const bool exists = row < QUERIES;
    const auto statistic = [&](auto x, float blank) {
      return exists ? *x(0, batch, head, row) : blank;
    };
    by[h] = normalizer(statistic(READ(Shift), 0), statistic(READ(Logsum), INFINITE));
    const Element* output = READ(Output)(batch, row, head, 0);
    term[h] = row_term(output, READ(DOutput)(batch, row, head, 0), exists);
    if constexpr (HAS_D_LOGSUM) term[h] -= statistic(READ(DLogsum), 0);
    if (top < QUERIES && lane() % 4 == 0 && block.first_column == 0) {
      float* saved = WRITE(Statistics)(batch, head, top / 64, within);
      saved[0] = by[h].shift, saved[64] = by[h].logsum, saved[128] = term[h];
    }
  }

  const auto d_bias = WRITE(DBias);
  Square d_query[SQUARES] = {};
  block.visit(READ(Key), READ(Value), scoring, [&](int keys, int values, int first) {
    Square x, d_weights;
    matmul_transposed<WIDTH>(x, queries, keys);
    matmul_transposed<WIDTH>(d_weights, d_outputs, values);
    finish<1>(x);
    scoring.apply<false>(x, head, top, first);
    EACH(i, 32) x.at[i] = weight(x.at[i], by[x.half(i)]);
    finish(d_weights);
    EACH(i, 32) x.at[i] *= d_weights.at[i] - term[x.half(i)];
#if HAS_D_BIAS
    EACH(i, 32) {
      const int query = top + x.row(i), key = first + x.column(i);
      if (query < QUERIES && key < KEYS && block.first_column == 0 && x.at[i] != 0)
        atomicAdd(d_bias(batch, head, query, key), x.at[i]);
    }
#endif
    add_matmuls(d_query, factor(x), keys, block.first_column);
    EACH(j, SQUARES) finish(d_query[j]);
  });

  EACH(j, SQUARES) EACH(i, 32) d_query[j].at[i] *= SCALE;
  store_rows(d_query, queries, WRITE(DQuery), batch, head, top, QUERIES, block.first_column);
}
