// Sorts rows of LENGTH 32-bit keys. Each item holds its key above its place in the row, so no two
// are equal, and the order is stable.

constexpr int RUNS = (LENGTH + RUN - 1) / RUN;

// A bitonic network. Each block sorts one run of a row.
KERNEL(sort_runs, THREADS, 2) {
  __shared__ uint64 items[RUN];
  const int64 row = (int64)(blockIdx.x / RUNS) * LENGTH;
  const int first = blockIdx.x % RUNS * RUN;
  const uint32* keys = (const uint32*)SLOT(inputs, 0) + row;
  uint64* sorted = (uint64*)SLOT(outputs, 1) + row;
  for (int k = threadIdx.x; k < RUN; k += THREADS)
    items[k] = first + k < LENGTH ? (uint64)keys[first + k] << 32 | (uint32)(first + k) : ~0ull;
#pragma unroll 1
  for (int size = 2; size <= RUN; size *= 2) {
#pragma unroll 1
    for (int gap = size / 2; gap; gap /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < RUN / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & (gap - 1));
        const uint64 a = items[low], b = items[low + gap];
        if ((a > b) == ((low & size) == 0)) items[low] = b, items[low + gap] = a;
      }
    }
  }
  __syncthreads();
  for (int k = threadIdx.x; k < RUN && first + k < LENGTH; k += THREADS)
    sorted[first + k] = items[k];
}

// How many of the first `count` items of a merge come from `a`. A warp tries 32 places at a time.
INLINE int share_of(const uint64* a, int a_length, const uint64* b, int b_length, int count) {
  int low = maximum(count - b_length, 0), high = minimum(count, a_length);
  while (low < high) {
    const int step = (high - low + 31) / 32, place = low + threadIdx.x % 32 * step;
    const int taken = __popc(__ballot_sync(~0u, place < high && a[place] < b[count - 1 - place]));
    high = minimum(high, low + taken * step);
    low = taken ? low + (taken - 1) * step + 1 : low;
  }
  return low;
}

// Merges pairs of runs, whose length is the third argument. Each block makes RUN items of the
// result, among which an item moves up by as many places as the other run has smaller ones.
KERNEL(merge_runs, THREADS, 3) {
  __shared__ uint64 items[RUN];
  __shared__ int shares[2];
  const int64 row = (int64)(blockIdx.x / RUNS) * LENGTH;
  const int run = slots.at[2], first = blockIdx.x % RUNS * RUN, start = first & -(2 * run);
  const int a_length = minimum(run, LENGTH - start), b_length = minimum(run, LENGTH - start - a_length);
  const int count = minimum(RUN, LENGTH - first), before = first - start, warp = threadIdx.x / 32;
  const uint64 *a = (const uint64*)SLOT(inputs, 0) + row + start, *b = a + a_length;
  if (warp < 2) {
    const int share = share_of(a, a_length, b, b_length, before + warp * count);
    if (threadIdx.x % 32 == 0) shares[warp] = share;
  }
  __syncthreads();
  const int from_a = shares[1] - shares[0];
  for (int k = threadIdx.x; k < count; k += THREADS)
    items[k] = k < from_a ? a[shares[0] + k] : b[before - shares[0] + k - from_a];
  __syncthreads();
  uint64* const to = (uint64*)SLOT(outputs, 1) + row + first;
  for (int k = threadIdx.x; k < count; k += THREADS) {
    const uint64 item = items[k];
    int low = k < from_a ? from_a : 0, high = k < from_a ? count : from_a;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (items[middle] < item) low = middle + 1;
      else high = middle;
    }
    to[k + low - from_a] = item;
  }
}
