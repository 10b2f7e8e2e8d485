// An online softmax: what has been summed is rescaled whenever a row's peak rises.

KERNEL(attention_forward, BOUNDS, BUFFERS) {
  QueryBlock<1> block;
  const int batch = block.batch, head = block.head, top = block.top;
  const Scoring scoring = SCORING(batch);
  copy_rows<128>(block.own_tile, READ(Query), batch, head, top, QUERIES);

  Square output[SQUARES] = {};
  float peak[2] = {-INFINITE, -INFINITE}, sum[2] = {};
  const auto shift = [&](int h) { return peak[h] == -INFINITE ? 0 : peak[h]; };

  block.visit(READ(Key), READ(Value), scoring, [&](int keys, int values, int first) {
    Square x;
    matmul_transposed<WIDTH>(x, block.own_tile, keys);
    finish(x);
    scoring.apply<false>(x, head, top, first);
    float highest[2] = {x.at[0], x.at[2]}, kept[2];
    EACH(i, 32) highest[x.half(i)] = fmaxf(highest[x.half(i)], x.at[i]);
    EACH(h, 2) {
      const float before = peak[h];
      highest[h] = across_row(highest[h], [](float a, float b) { return fmaxf(a, b); });
      peak[h] = fmaxf(before, highest[h]);
      kept[h] = weight(before, {shift(h), 0});
      sum[h] *= kept[h];
    }
    EACH(i, 32) sum[x.half(i)] += x.at[i] = weight(x.at[i], {shift(x.half(i)), 0});
    EACH(j, SQUARES) EACH(i, 32) output[j].at[i] *= kept[x.half(i)];
    add_matmuls(output, factor(x), values, block.first_column);
    EACH(j, SQUARES) finish(output[j]);
  });

  float inverse[2];
  EACH(h, 2) {
    const float total = row_sum(sum[h]), divisor = total == 0 ? INFINITE : total;
    const int row = top + Square::row(2 * h);
    inverse[h] = 1 / divisor;
    if (row < QUERIES && lane() % 4 == 0 && block.first_column == 0) {
      const float scaled = *WRITE(Shift)(0, batch, head, row) = shift(h) * UNIT;
      *WRITE(Logsum)(0, batch, head, row) = logf(divisor) + __fmaf_rn(shift(h), UNIT, -scaled);
    }
  }
  EACH(j, SQUARES) EACH(i, 32) output[j].at[i] *= inverse[Square::half(i)];
  store_rows(output, block.own_tile, WRITE(Output), batch, head, top, QUERIES, block.first_column);
}
