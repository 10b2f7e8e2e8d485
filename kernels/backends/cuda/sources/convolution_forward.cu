// output[row, feature] = the sum over columns of patches[row, column] * kernel[feature, column].
// A stage is one panel of patches for each warpgroup, then one of the kernel for each square.

KERNEL(convolution_forward, BOUNDS, BUFFERS) {
  const int first_feature = blockIdx.x % FEATURE_BLOCKS * SQUARES * 64;
  const int group = blockIdx.x / FEATURE_BLOCKS % GROUPS, warpgroup = own_warpgroup();
  const int top = (blockIdx.x / (FEATURE_BLOCKS * GROUPS) * WARPGROUPS + warpgroup) * 64;
  const auto panel = [](int stage, int i) {
    return (stage * (WARPGROUPS + SQUARES) + i) * PANEL_BYTES;
  };
  const auto input = READ(Input);
  const auto kernel = READ(Kernel);

  Square sums[SQUARES] = {};
  pipeline((DEPTH + PANEL - 1) / PANEL, [&](int step, int stage) {
    copy_tile<PANEL, 128>(panel(stage, warpgroup), [&](int row, int column) {
      return patch_source(input, group, top + row, step * PANEL + column);
    });
    if (WARPGROUPS > 2 && warpgroup >= 2) return;
    EACH(j, SQUARES) copy_tile<PANEL, SHARERS>(panel(stage, WARPGROUPS + j), [&](int row, int column) {
      row += first_feature + 64 * j, column += step * PANEL;
      return Source{kernel(0, group, row, column), row < FEATURES && column < DEPTH};
    });
  }, [&](int step, int stage) {
    EACH(j, SQUARES)
      matmul_transposed<PANEL>(sums[j], panel(stage, warpgroup), panel(stage, WARPGROUPS + j), true);
    EACH(j, SQUARES) finish(sums[j]);
  });

  const auto output = WRITE(Output);
  EACH(j, SQUARES) store_square(sums[j], warpgroup * SQUARE_BYTES, [&](int row, int feature) {
    row += top, feature += first_feature + 64 * j;
    return row < ROWS && feature < FEATURES ? output(0, row, group, feature) : nullptr;
  });
}
