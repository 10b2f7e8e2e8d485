// A convolution as an implicit GEMM with the matrix of patches, whose tiles are gathered from the
// input. A row of that matrix is one place of the output; a column is one tap and channel.
// There are always three spatial axes. CHANNELS and FEATURES are those of one group.

// LENGTH, PLACES, TAPS, STRIDE, DILATION and BEFORE (the zeros ahead of the input) have a number
// for each axis.
#define OF_AXIS(name) (axis == 0 ? name##_0 : axis == 1 ? name##_1 : name##_2)

constexpr int ROWS = BATCH * PLACES_0 * PLACES_1 * PLACES_2;
constexpr int DEPTH = TAPS_0 * TAPS_1 * TAPS_2 * CHANNELS;
constexpr int SHARERS = WARPGROUPS > 1 ? 256 : 128;  // threads that copy what all warpgroups read
constexpr int FEATURE_BLOCKS = (FEATURES + 64 * SQUARES - 1) / (64 * SQUARES);

// The offsets due to the row and to the column are kept apart, as one of them is loop-invariant.
INLINE Source patch_source(Input input, int group, uint32 row, uint32 column) {
  bool exists = row < ROWS && column < DEPTH;
  Offset row_offset = 0, column_offset = group * CHANNELS + column % CHANNELS;
  Offset step = GROUPS * CHANNELS;
  uint32 tap = column / CHANNELS;
  EACH(reversed, 3) {
    const int axis = 2 - reversed;
    const int start = (int)(row % OF_AXIS(PLACES)) * OF_AXIS(STRIDE) - OF_AXIS(BEFORE);
    const int reach = tap % OF_AXIS(TAPS) * OF_AXIS(DILATION);
    if (OF_AXIS(PADDED)) exists &= (uint32)(start + reach) < OF_AXIS(LENGTH);
    row_offset += start * step, column_offset += reach * step;
    row /= OF_AXIS(PLACES), tap /= OF_AXIS(TAPS), step *= OF_AXIS(LENGTH);
  }
  return {input(0, 0, 0, 0) + (row_offset + (Offset)row * step + column_offset), exists};
}
