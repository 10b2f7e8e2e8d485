// Merges pairs of sorted runs. Each thread makes $EACH items of the result, having found by
// bisection how many of those before them come from the first run.
let number = $INDEX(group) * $THREADS + $INDEX(thread);
if number >= $ROWS * $SHARES { return; }
let first = u32(number % $SHARES) * $EACH;
let start = first / (2 * $RUN) * (2 * $RUN);
let a_length = min($RUN, $LENGTH - start);
let b_length = min($RUN, $LENGTH - start - a_length);
let a = 2 * (number / $SHARES * $LENGTH + $INDEX(start));
let b = a + 2 * $INDEX(a_length);
let before = first - start;
var low = before - min(before, b_length);
var high = min(before, a_length);
while low < high {
  let middle = (low + high) / 2;
  if precedes($load(a + 2 * $INDEX(middle)), $load(b + 2 * $INDEX(before - 1 - middle))) {
    low = middle + 1;
  } else {
    high = middle;
  }
}
for (var k = before; k < min(before + $EACH, a_length + b_length); k++) {
  var x = vec2(0xffffffffu);
  var y = x;
  if low < a_length { x = $load(a + 2 * $INDEX(low)); }
  if k - low < b_length { y = $load(b + 2 * $INDEX(k - low)); }
  $store(a + 2 * $INDEX(k), select(y, x, precedes(x, y)));
  low += u32(precedes(x, y));
}
