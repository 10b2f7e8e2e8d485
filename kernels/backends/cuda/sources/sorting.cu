// Stable radix sorts and selections, in rows of LENGTH keys of BITS bits, by digits of 8 bits.
//
// A block holds a tile of a row in its registers. Each warp has a stretch of the tile, of which its
// lanes take every 32nd key. Beyond the row's end, keys are the greatest, and so stay last.
// A macro of its name in capitals chooses the kernel to compile.

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define EACH_DIGIT(digit) for (int digit = threadIdx.x; digit < 256; digit += THREADS)

constexpr int THREADS = 32 * WARPS, TILE = THREADS * ITEMS, TILES = (LENGTH + TILE - 1) / TILE;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE int place_of(int item) { return (warp() * ITEMS + item) * 32 + lane(); }  // in the tile
INLINE int64 row_start() { return (int64)(blockIdx.x / TILES) * LENGTH; }
INLINE int tile_start() { return blockIdx.x % TILES * TILE; }
INLINE bool exists(int place) { return LENGTH % TILE == 0 || tile_start() + place < LENGTH; }
INLINE int lower_lanes(uint32 lanes) { return __popc(lanes & (1u << lane()) - 1); }

INLINE void load_tile(uint32* values, const char* rows) {
  const uint32* tile = (const uint32*)rows + row_start() + tile_start();
  EACH(i, ITEMS) values[i] = exists(place_of(i)) ? tile[place_of(i)] : ~0u >> 32 - BITS;
}

// The sum of x over this lane and those before it.
INLINE int running_sum(int x) {
  EACH(level, 5) {
    const int other = __shfl_up_sync(~0u, x, 1 << level);
    if (lane() >= 1 << level) x += other;
  }
  return x;
}

// One warp replaces each of 256 counts by the sum of those before it.
INLINE void to_starts(int* counts) {
  int own[8], total = 0;
  load<8>(own, counts + 8 * lane());
  EACH(i, 8) total += own[i];
  int start = running_sum(total) - total;
  EACH(i, 8) start += own[i], own[i] = start - own[i];
  store<8>(counts + 8 * lane(), own);
}

#ifdef SELECT_LEAST
// Gives the COUNT least keys of each tile and their places in the row, in their old order.
KERNEL(select_least, THREADS, 3) {
  __shared__ __align__(16) int starts[BITS / 8][256];
  __shared__ int found[2][WARPS];
  uint32 keys[ITEMS];
  load_tile(keys, SLOT(inputs, 0));
  EACH(pass, BITS / 8) EACH_DIGIT(digit) starts[pass][digit] = 0;
  __syncthreads();

  uint32 last = 0;    // the digits so far of the last key to be taken
  int ties = COUNT;   // how many to take of the keys that begin with them
  EACH(pass, BITS / 8) {
    const int shift = BITS - 8 - 8 * pass;
    EACH(i, ITEMS) if (keys[i] >> shift >> 8 == last) atomicAdd(&starts[pass][keys[i] >> shift & 255], 1);
    __syncthreads();
    if (warp() == 0) to_starts(starts[pass]);
    __syncthreads();
    int digit = -1;
    EACH(j, 8) digit += __popc(__ballot_sync(~0u, starts[pass][32 * j + lane()] < ties));
    last = last << 8 | digit, ties -= starts[pass][digit];
  }

  int less = 0, equal = 0;  // in this warp, and then in all that comes before a key
  EACH(i, ITEMS) {
    less += __popc(__ballot_sync(~0u, keys[i] < last));
    equal += __popc(__ballot_sync(~0u, keys[i] == last));
  }
  if (lane() == 0) found[0][warp()] = less, found[1][warp()] = equal;
  __syncthreads();
  less = __shfl_sync(~0u, running_sum(lane() < warp() ? found[0][lane()] : 0), 31);
  equal = __shfl_sync(~0u, running_sum(lane() < warp() ? found[1][lane()] : 0), 31);
  uint32* const least = (uint32*)SLOT(outputs, 1) + (int64)blockIdx.x * COUNT;
  int* const places = (int*)SLOT(outputs, 2) + (int64)blockIdx.x * COUNT;
  EACH(i, ITEMS) {
    const uint32 are_less = __ballot_sync(~0u, keys[i] < last);
    const uint32 are_equal = __ballot_sync(~0u, keys[i] == last);
    const int tie = equal + lower_lanes(are_equal);
    if (keys[i] < last || keys[i] == last && tie < ties) {
      const int to = less + lower_lanes(are_less) + minimum(tie, ties);
      least[to] = keys[i], places[to] = minimum(tile_start() + place_of(i), LENGTH - 1);
    }
    less += __popc(are_less), equal += __popc(are_equal);
  }
}
#else
struct Shared {
  int counts[WARPS][256], starts[256], offsets[256];
  uint32 keys[TILE];
  uint16 tags[TILE];
};
extern __shared__ __align__(16) char shared_memory[];
INLINE Shared& shared() { return *(Shared*)shared_memory; }

// The lanes that have the same digit. The instruction for this takes a step for each distinct one.
INLINE uint32 peers(uint32 digit) {
  uint32 lanes = ~0u;
  EACH(bit, 8) {
    const bool is_set = digit & 1 << bit;
    const uint32 set = __ballot_sync(~0u, is_set);
    lanes &= is_set ? set : ~set;
  }
  return lanes;
}

// Puts the tile into shared memory, in the order of one digit. A 16-bit tag goes with each key.
INLINE void sort_by_digit(const uint32* keys, uint32* tags, int shift) {
  int* const counts = shared().counts[warp()];
  EACH(j, 8) counts[32 * j + lane()] = 0;
  EACH(i, ITEMS) {  // a tag's high half gets the number of earlier such digits in this warp
    const uint32 digit = keys[i] >> shift & 255, same = peers(digit);
    __syncwarp();
    const int earlier = counts[digit] + lower_lanes(same);
    __syncwarp();
    if (same >> lane() == 1) counts[digit] = earlier + 1;
    tags[i] |= earlier << 16;
  }
  __syncthreads();
  EACH_DIGIT(digit) {
    int total = 0;
    EACH(other, WARPS) {
      const int count = shared().counts[other][digit];
      shared().counts[other][digit] = total;
      total += count;
    }
    shared().starts[digit] = total;
  }
  __syncthreads();
  if (warp() == 0) to_starts(shared().starts);
  __syncthreads();
  EACH(i, ITEMS) {
    const int digit = keys[i] >> shift & 255;
    const int to = shared().starts[digit] + counts[digit] + (tags[i] >> 16);
    shared().keys[to] = keys[i], shared().tags[to] = tags[i];
  }
  __syncthreads();
}

#ifdef SORT_ROWS
// From keys to the places of the sorted ones.
KERNEL(sort_rows, THREADS, 2) {
  uint32 keys[ITEMS], places[ITEMS];
  load_tile(keys, SLOT(inputs, 0));
  EACH(i, ITEMS) places[i] = place_of(i);
#pragma unroll 1
  for (int shift = 0; shift < BITS; shift += 8) {
    sort_by_digit(keys, places, shift);
    EACH(i, ITEMS) keys[i] = shared().keys[place_of(i)], places[i] = shared().tags[place_of(i)];
  }
  uint32* const order = (uint32*)SLOT(outputs, 1) + row_start();
  EACH(i, ITEMS) if (exists(place_of(i))) order[place_of(i)] = places[i];
}
#else
// A longer row takes three launches for each digit. For each row and digit, `tallies` has a number
// for each tile, and then their total.
INLINE int64 tally_of(int digit) { return ((int64)(blockIdx.x / TILES) * 256 + digit) * (TILES + 1); }

#if defined(COUNT_DIGITS)
// The arguments are the keys, the tallies and the digit's shift.
KERNEL(count_digits, THREADS, 3) {
  __shared__ int counts[256];
  uint32 keys[ITEMS];
  load_tile(keys, SLOT(inputs, 0));
  EACH_DIGIT(digit) counts[digit] = 0;
  __syncthreads();
  EACH(i, ITEMS) atomicAdd(&counts[keys[i] >> (int)slots.at[2] & 255], 1);
  __syncthreads();
  EACH_DIGIT(digit) ((int*)SLOT(outputs, 1))[tally_of(digit) + blockIdx.x % TILES] = counts[digit];
}
#elif defined(SUM_TALLIES)
// A warp replaces the tallies of one row and digit by the sums of those before them.
KERNEL(sum_tallies, 128, 1) {
  constexpr int AT_ONCE = TILES < 512 ? (TILES + 31) / 32 : 16;
  int* const tallies = (int*)SLOT(outputs, 0) + ((int64)blockIdx.x * 4 + warp()) * (TILES + 1);
  int total = 0;
  for (int first = lane(); first - lane() < TILES; first += 32 * AT_ONCE) {
    int counts[AT_ONCE];
    EACH(j, AT_ONCE) counts[j] = first + 32 * j < TILES ? tallies[first + 32 * j] : 0;
    EACH(j, AT_ONCE) {
      const int sum = running_sum(counts[j]);
      if (first + 32 * j < TILES) tallies[first + 32 * j] = total + sum - counts[j];
      total += __shfl_sync(~0u, sum, 31);
    }
  }
  if (lane() == 0) tallies[TILES] = total;
}
#else
// The arguments are the keys and their first places, where these go, the tallies and the shift.
// A tile is sorted first, so that the keys with each digit are stored together.
KERNEL(move_by_digit, LAUNCH_BOUNDS(THREADS, (ITEMS > 8 ? 768 : 1024) / THREADS), 6) {
  const int shift = slots.at[5];
  const int* const tallies = (const int*)SLOT(inputs, 4);
  uint32 keys[ITEMS], tags[ITEMS];
  load_tile(keys, SLOT(inputs, 0));
  EACH(i, ITEMS) tags[i] = place_of(i);
  EACH_DIGIT(digit) shared().offsets[digit] = tallies[tally_of(digit) + TILES];
  __syncthreads();
  if (warp() == 0) to_starts(shared().offsets);
  sort_by_digit(keys, tags, shift);
  EACH_DIGIT(digit)
    shared().offsets[digit] += tallies[tally_of(digit) + blockIdx.x % TILES] - shared().starts[digit];
  __syncthreads();
  const uint32* const places = (const uint32*)SLOT(inputs, 1) + row_start();
  uint32* const moved_keys = (uint32*)SLOT(outputs, 2) + row_start();
  uint32* const moved_places = (uint32*)SLOT(outputs, 3) + row_start();
  EACH(i, ITEMS) {
    tags[i] = tile_start() + shared().tags[place_of(i)];
    if (shift && exists(place_of(i))) tags[i] = places[tags[i]];
  }
  EACH(i, ITEMS) if (exists(place_of(i))) {
    const uint32 key = shared().keys[place_of(i)];
    const int to = shared().offsets[key >> shift & 255] + place_of(i);
    if (shift + 8 < BITS) moved_keys[to] = key;
    moved_places[to] = tags[i];
  }
}
#endif
#endif
#endif
