// Functions that shaders get on demand. Each is made for both float types: $T is the type, $U the
// unsigned integer of its width, $FRACTION the number of its fraction's bits, and $BIAS its
// exponent's.

// Drivers apply algebra that changes results, and WGSL cannot forbid it. They cannot see through
// these, as `zero` is known only when the shader runs.
fn hide_$T(x: $T) -> $T { return bitcast<$T>(bitcast<$U>(x) ^ $U(zero)); }

// No driver can tell that this equals `hide` of the same value.
fn disguise_$T(x: $T) -> $T { return bitcast<$T>(bitcast<$U>(x) + $U(zero)); }

// Shifted, so that `hide` does not undo it.
fn from_bits_$T(bits: $U) -> $T { return bitcast<$T>(bits ^ $U(zero << 1)); }

fn magnitude_$T(x: $T) -> $U { return bitcast<$U>(x) & $MAGNITUDE; }

fn is_nan_$T(x: $T) -> bool { return magnitude_$T(x) > $INFINITY; }

// If a driver knew that `a` is no NaN, it would make a maximum of the choice, and drop a NaN in `b`.
fn max_$T(a: $T, b: $T) -> $T { return select(b, a, (a > b) | is_nan_$T(hide_$T(a))); }

fn min_$T(a: $T, b: $T) -> $T { return select(b, a, (a < b) | is_nan_$T(hide_$T(a))); }

// The same for a b that is not NaN.
fn at_least_$T(a: $T, b: $T) -> $T { return select(a, b, hide_$T(a) <= b); }

fn at_most_$T(a: $T, b: $T) -> $T { return select(a, b, hide_$T(a) >= b); }

// The built-in quotient is a product with a rough reciprocal, which a step of Newton's method
// corrects. Scaling keeps the reciprocal and the residual in range.
fn scaled_quotient_$T(x: $T, y: $T) -> $T {
  let for_small = select($T(1), $T($SCALE), min(abs(x), abs(y)) < 1 / ($SCALE * $SCALE));
  let scale = select(for_small, $T(1 / $SCALE), abs(y) > $SCALE * $SCALE);
  let a = hide_$T(x * scale);
  let b = disguise_$T(y * scale);
  let reciprocal = hide_$T(1 / b);
  let rough = hide_$T(a * reciprocal);
  let better = fma(hide_$T(fma(-rough, b, a)), reciprocal, rough);
  return select(better, rough, is_nan_$T(better) | (rough == 0));
}

// Without scaling, whatever leaves the range fails the test, as NaN does.
fn divide_$T(x: $T, y: $T) -> $T {
  let a = shield_$T(x);
  let b = shield_other_$T(y);
  let reciprocal = shield_$T(1 / disguise_$T(y));
  let rough = shield_$T(multiply_$T(a, reciprocal));
  let better = fma(shield_$T(fma(-rough, b, a)), reciprocal, rough);
  if abs(better) > $SMALL && abs(a) > $SMALL && abs(b) < 1 / $SMALL { return better; }
  return scaled_quotient_$T(x, y);
}

// Quotients can share a reciprocal. It is NaN for a divisor that needs `divide`.
fn reciprocal_f32(y: f32) -> f32 {
  let rough = hide_f32(1 / disguise_f32(y));
  let better = fma(hide_f32(fma(-rough, hide_f32(y), 1)), rough, rough);
  return select(from_bits_f32(0x7fc00000), better, bitcast<u32>(y) - 0x21800000 <= 0x3c000000);
}

// It is wrong if it is not finite, or if the `rank` of x is below that of 2**-60.
fn quotient_f32(x: f32, y: f32, reciprocal: f32) -> f32 {
  let rough = shield_f32(multiply_f32(x, reciprocal));
  return fma(shield_f32(fma(rough, y, -x)), -reciprocal, rough);
}

// It drops the sign, and puts zeros last.
fn rank_f32(x: f32) -> u32 { return 2 * bitcast<u32>(x) - 1; }

fn root_$T(x: $T) -> $T {
  let rough = hide_$T(sqrt(x));
  let better = fma(hide_$T(fma(-rough, rough, x)), 0.5 * inverseSqrt(x), rough);
  return select(better, rough, is_nan_$T(better));
}

// Some drivers round the ties of a float64 wrongly.
fn round_f64(x: f64) -> f64 {
  let size = hide_f64(hide_f64(abs(x)) + 4503599627370496.0lf) - 4503599627370496.0lf;
  let whole = bitcast<f64>(bitcast<u64>(size) | (bitcast<u64>(x) ^ magnitude_f64(x)));
  return select(x, whole, abs(x) < 4503599627370496.0lf);
}

fn round_f32(x: f32) -> f32 { return round(x); }

fn rsqrt_f32(x: f32) -> f32 { return inverseSqrt(x); }

fn rsqrt_f64(x: f64) -> f64 { return divide_f64(1, root_f64(x)); }

// Long division of the mantissas, eight bits at a time.
fn fmod_$T(x: $T, y: $T) -> $T {
  let a = magnitude_$T(x);
  let b = magnitude_$T(y);
  if a >= $INFINITY || b > $INFINITY || b == 0 { return from_bits_$T($MAGNITUDE); }
  if a < b { return x; }
  let high = max(a >> $FRACTION, $U(1));
  let low = max(b >> $FRACTION, $U(1));
  let divisor = b - ((low - 1) << $FRACTION);
  var rest = (a - ((high - 1) << $FRACTION)) % divisor;
  for (var left = u32(high - low); left > 0; left -= min(left, 8u)) {
    rest = (rest << min(left, 8u)) % divisor;
  }
  let size = hide_$T($T(rest) * $EPSILON) * bitcast<$T>(low << $FRACTION);
  return bitcast<$T>(bitcast<$U>(size) | (bitcast<$U>(x) ^ a));
}

// (r, q) with x = (4n + q) pi / 2 + r, for a large x, by Payne and Hanek's method. The mantissa is
// multiplied by the bits of 2 / pi that matter, in digits of 14 bits from the lowest. The product's
// digits are signed, so its fraction is the one nearest to zero, and their sum cannot cancel.
fn quarter_turns_$T(x: $T) -> vec2<$T> {
  let a = magnitude_$T(x);
  if a >= $INFINITY { return vec2(from_bits_$T($MAGNITUDE), 0); }
  let exponent = a >> $FRACTION;
  let m = a - ((exponent - 1) << $FRACTION);
  let top = m >> 28;
  let digits = vec4(u32(m), u32(m >> 14), u32(top), u32(top >> 14)) & vec4(0x3fffu);
  var window = vec4u();
  var carry = 0u;
  var digit = $T(0);
  var high = $T(0);
  var low = $T(0);
  for (var column = $COLUMNS; column >= 0; column--) {
    let sum = hide_$T(digit + high);
    low = hide_$T(hide_$T(hide_$T(digit - sum) + high) + low) / 16384;
    high = hide_$T(sum / 16384);
    let at = u32(i32(exponent) - $BIAS - $FRACTION + 14 * column + 50);
    let next = (two_over_pi_$T(at / 32 + 1) >> 1) >> (31 - at % 32);
    window = vec4(((two_over_pi_$T(at / 32) << (at % 32)) | next) >> 18, window.xyz);
    let total = dot(digits, window) + carry + 8192;
    digit = $T(i32(total & 0x3fff) - 8192);
    carry = total >> 14;
  }
  let r = fma(high, $HALF_PI, hide_$T(fma(high, $HALF_PI_REST, hide_$T(low) * $HALF_PI)));
  return select(vec2(r, digit), -vec2(r, digit), x < 0);
}

fn rare_sin_$T(x: $T) -> $T { let t = quarter_turns_$T(x); return turned_sine_$T(t.x, t.y); }

fn rare_cos_$T(x: $T) -> $T { let t = quarter_turns_$T(x); return turned_sine_$T(t.x, t.y + 1); }

fn rare_tan_$T(x: $T) -> $T { let t = quarter_turns_$T(x); return turned_tangent_$T(t.x, t.y); }

// Half precision is held as its bits. The built-in conversions may round in any direction.
fn from_float16(h: u32) -> f32 {
  let size = h & 0x7fff;
  let normal = (size << 13) + select(0x38000000u, 0x70000000u, size >= 0x7c00);
  let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
  return bitcast<f32>(select(normal, subnormal, size < 0x400) | ((h ^ size) << 16));
}

fn to_float16(x: f32) -> u32 {
  let size = magnitude_f32(x);
  let normal = min((size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13, 0x7c00u);
  let subnormal = u32(round(min(bitcast<f32>(size), 1) * 0x1p24f));
  let h = select(select(normal, subnormal, size < 0x38800000), 0x7e00u, size > 0x7f800000);
  return h | ((bitcast<u32>(x) ^ size) >> 16);
}

fn from_bfloat16(h: u32) -> f32 { return bitcast<f32>(h << 16); }

fn to_bfloat16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, (bits >> 16) | 0x40, is_nan_f32(x));
}

// For an adapter without float64, which still has to take Python's floats as arguments.
fn from_float64(words: vec2u) -> f32 {
  let size = words.y & 0x7fffffff;
  let kept = ((size - 0x38000000) << 3) | (words.x >> 29);
  let rounded = kept + u32((words.x & 0x1fffffff) + (kept & 1) > 0x10000000);
  var bits = select(select(rounded, 0u, size < 0x38000000), 0x7f800000u, size >= 0x47f00000);
  if (size | u32(words.x != 0)) > 0x7ff00000 { bits = 0x7fc00000u; }
  return bitcast<f32>(select(bits, 0u, bits < 0x800000) | (words.y ^ size));
}
