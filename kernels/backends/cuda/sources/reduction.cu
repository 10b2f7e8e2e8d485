// Reduces [outer, length, inner] to [outer, chunks, inner], for arrays of any size. A `team` of
// threads, a power of 2, makes each result. Neighbouring threads read neighbouring elements.
extern "C" __global__ void __launch_bounds__(THREADS) reduction(
    const Element* x, Result* out, Total total, long long results, long long length, long long inner,
    int chunks, int team) {
  __shared__ Total totals[THREADS];
  const int teams = THREADS / team, gap = inner == 1 ? 1 : teams, member = threadIdx.x / gap % team;
  const long long result = (long long)blockIdx.x * teams + (inner == 1 ? threadIdx.x / team : threadIdx.x % teams);
  if (result < results) {
    const long long line = result / inner, step = chunks * team;
    x += line / chunks * length * inner + result % inner;
#pragma unroll 8
    for (long long k = line % chunks * team + member; k < length; k += step)
      total = COMBINE(total, (Total)x[k * inner]);
  }
  for (int half = team / 2; half; half /= 2) {
    if (member / half == 1) totals[threadIdx.x] = total;
    __syncthreads();
    if (member < half) total = COMBINE(total, totals[threadIdx.x + half * gap]);
  }
  if (result < results && member == 0) out[result] = total;
}
