// Jacobi's method: plane rotations, until a matrix is diagonal or, if ONE_SIDED, its columns are
// orthogonal. A workgroup has one matrix of order SIZE, padded with zeros to the even WIDTH. It gives
// the values and the product of its rotations. Failure gives NaN.
alias Real = $T;
const SIZE = ${SIZE}u;
const ONE_SIDED = $ONE_SIDED;
const THREADS = ${THREADS}u;
const WIDTH = SIZE + SIZE % 2;
const PITCH = WIDTH + 1;
const PAIRS = WIDTH / 2;
const ROUNDS = WIDTH - 1;
const EPSILON = Real($EPSILON);

var<workgroup> a: array<Real, WIDTH * PITCH>;  // a column to a row, as is the basis
var<workgroup> basis: array<Real, WIDTH * PITCH>;
var<workgroup> keys: array<Real, WIDTH>;
var<workgroup> rotations: array<vec4<Real>, PAIRS>;
var<workgroup> exponent: atomic<u32>;
var<workgroup> last_moved: atomic<u32>;

// A tournament: each index meets every other in one sweep of rounds.
fn pair(turn: u32, k: u32) -> vec2u {
  return vec2((turn + k) % ROUNDS, select((turn + ROUNDS - k) % ROUNDS, ROUNDS, k == 0));
}

// The sine and versine that make [[first, off], [off, second]] diagonal, and its new diagonal. A
// cosine in place of the versine would make all small rotations stretch a little.
fn diagonalizing(first: Real, second: Real, off: Real) -> vec4<Real> {
  let ratio = divide_$T(second - first, 2 * off);
  let size = divide_$T(1, abs(ratio) + root_$T(fma(ratio, ratio, 1)));
  let tangent = select(size, -size, ratio < 0);
  let cosine = divide_$T(1, root_$T(fma(tangent, tangent, 1)));
  let sine = tangent * cosine;
  let shift = tangent * off;
  return vec4(sine, divide_$T(sine * sine, 1 + cosine), first - shift, second + shift);
}

fn rotated(rotation: vec4<Real>, x: Real, y: Real) -> vec2<Real> {
  let towards = hide_$T(fma(x, rotation.y, rotation.x * y));
  return vec2(x - towards, y + hide_$T(fma(rotation.x, x, -y * rotation.y)));
}

fn row_product(p: u32, q: u32) -> Real {
  var sum = Real(0);
  for (var k = 0u; k < SIZE; k++) { sum = fma(a[p * PITCH + k], a[q * PITCH + k], sum); }
  return sum;
}

fn row_length(p: u32) -> Real {
  var largest = Real(0);
  var sum = Real(0);
  for (var k = 0u; k < SIZE; k++) { largest = max(largest, abs(a[p * PITCH + k])); }
  for (var k = 0u; k < SIZE && largest > 0; k++) {
    let x = divide_$T(a[p * PITCH + k], largest);
    sum = fma(x, x, sum);
  }
  return largest * root_$T(sum);
}

// With a sine of 0 if none is needed.
fn rotation_for(p: u32, q: u32) -> vec4<Real> {
  var x = vec3(a[p * PITCH + p], a[q * PITCH + q], a[p * PITCH + q]);
  // Judged beside its own diagonal, so that small eigenvalues of graded matrices are right too.
  var moves = abs(x.z) > EPSILON * max(root_$T(abs(x.x * x.y)), EPSILON);
  if ONE_SIDED {
    x = vec3(row_product(p, p), row_product(q, q), row_product(p, q));
    // The rounding errors in a dependent column can shrink for ever, and never be orthogonal.
    let is_noise = min(x.x, x.y) < $EPSILON * $EPSILON * $EPSILON * $EPSILON;
    moves = !is_noise && abs(x.z) > Real($TOLERANCE) * root_$T(x.x) * root_$T(x.y);
  }
  if !moves { return vec4<Real>(); }
  return diagonalizing(x.x, x.y, x.z);
}

fn play(thread: u32, turn: u32, sweep: u32) {
  if thread < PAIRS {
    let own = pair(turn, thread);
    rotations[thread] = rotation_for(own.x, own.y);
    if rotations[thread].x != 0 { atomicStore(&last_moved, sweep); }
  }
  workgroupBarrier();
  for (var k = thread; k < PAIRS * WIDTH; k += THREADS) {
    let at = pair(turn, k / WIDTH) * PITCH + k % WIDTH;
    let rows = rotated(rotations[k / WIDTH], a[at.x], a[at.y]);
    let vectors = rotated(rotations[k / WIDTH], basis[at.x], basis[at.y]);
    a[at.x] = rows.x; a[at.y] = rows.y;
    basis[at.x] = vectors.x; basis[at.y] = vectors.y;
  }
  workgroupBarrier();
  if ONE_SIDED { return; }
  for (var k = thread; k < PAIRS * WIDTH; k += THREADS) {
    let own = pair(turn, k / WIDTH);
    let rotation = rotations[k / WIDTH];
    let at = own + k % WIDTH * PITCH;
    var columns = rotated(rotation, a[at.x], a[at.y]);
    if rotation.x != 0 && k % WIDTH == own.x { columns = vec2(rotation.z, 0); }
    if rotation.x != 0 && k % WIDTH == own.y { columns = vec2(0, rotation.w); }
    a[at.x] = columns.x; a[at.y] = columns.y;
  }
  workgroupBarrier();
}

fn jacobi(group: u32, thread: u32) {
  if thread == 0 { atomicStore(&exponent, 1u); atomicStore(&last_moved, 0u); }
  workgroupBarrier();
  for (var k = thread; k < WIDTH * WIDTH; k += THREADS) {
    let i = k / WIDTH;
    let j = k % WIDTH;
    let place = select(max(i, j) * SIZE + min(i, j), j * SIZE + i, ONE_SIDED);
    var x = Real(0);
    if max(i, j) < SIZE { x = $load($INDEX(group) * $INDEX(SIZE * SIZE) + $INDEX(place)); }
    a[i * PITCH + j] = x;
    basis[i * PITCH + j] = select(Real(0), Real(1), i == j);
    atomicMax(&exponent, u32(magnitude_$T(x) >> $FRACTION));
  }
  workgroupBarrier();
  var is_sound = atomicLoad(&exponent) <= 2 * $BIAS;
  let scale = bitcast<Real>($U(min(atomicLoad(&exponent), 2u * $BIAS - 1)) << $FRACTION);
  for (var k = thread; k < WIDTH * WIDTH; k += THREADS) {
    a[k + k / WIDTH] = divide_$T(a[k + k / WIDTH], scale);
  }
  for (var sweep = 1u; is_sound; sweep++) {
    workgroupBarrier();
    for (var turn = 0u; turn < ROUNDS; turn++) { play(thread, turn, sweep); }
    if atomicLoad(&last_moved) < sweep { break; }
    is_sound = sweep < 60;
  }
  workgroupBarrier();
  for (var k = thread; k < SIZE; k += THREADS) {
    keys[k] = a[k * PITCH + k];
    if ONE_SIDED { keys[k] = -row_length(k); }
    if !is_sound { keys[k] = Real(k); }
  }
  workgroupBarrier();
  let failure = from_bits_$T($MAGNITUDE);
  for (var k = thread; k < SIZE; k += THREADS) {
    var rank = 0u;
    for (var j = 0u; j < SIZE; j++) { rank += u32(keys[j] < keys[k] || (keys[j] == keys[k] && j < k)); }
    let value = select(keys[k], abs(keys[k]), ONE_SIDED) * scale;
    $store_value(group * SIZE + rank, select(failure, value, is_sound));
    for (var j = 0u; j < SIZE; j++) {
      let place = $INDEX(group) * $INDEX(SIZE * SIZE) + $INDEX(j * SIZE + rank);
      $store_vector(place, select(failure, basis[k * PITCH + j], is_sound));
    }
  }
}
