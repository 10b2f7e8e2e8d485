// A bitonic network, in which each workgroup sorts one run of a row of keys. An item is a key and
// its place in the row, so no two are equal, and the order is stable.
let row = $INDEX(group / $RUNS) * $LENGTH;
let first = group % $RUNS * $RUN;
for (var k = thread; k < $RUN; k += $THREADS) {
  items[k] = vec2(0xffffffffu);
  if first + k < $LENGTH { items[k] = vec2(first + k, $load($KEY_INDEX(row) + $KEY_INDEX(first + k))); }
}
for (var size = 2u; size <= $RUN; size *= 2) {
  for (var gap = size / 2; gap > 0; gap /= 2) {
    workgroupBarrier();
    for (var pair = thread; pair < $RUN / 2; pair += $THREADS) {
      let low = 2 * pair - (pair & (gap - 1));
      let a = items[low];
      let b = items[low + gap];
      if precedes(b, a) == ((low & size) == 0) { items[low] = b; items[low + gap] = a; }
    }
  }
}
workgroupBarrier();
for (var k = thread; k < $RUN && first + k < $LENGTH; k += $THREADS) {
  $store(2 * (row + $INDEX(first + k)), items[k]);
}
