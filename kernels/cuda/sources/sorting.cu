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

// Merges pairs of runs, whose length is the third argument. An item moves up by as many places as
// the other run has smaller ones.
KERNEL(merge_runs, THREADS, 3) {
  const int64 at = (int64)blockIdx.x * THREADS + threadIdx.x;
  if (at >= SIZE) return;
  const int run = slots.at[2], place = at % LENGTH, other = (place ^ run) & -run;
  const uint64* from = (const uint64*)SLOT(inputs, 0) + (at - place);
  uint64* to = (uint64*)SLOT(outputs, 1) + (at - place);
  const uint64 item = from[place];
  int low = other, high = minimum(other + run, LENGTH);
  while (low < high) {
    const int middle = (low + high) / 2;
    if (from[middle] < item) low = middle + 1;
    else high = middle;
  }
  to[(place & ~run) + low - other] = item;
}
