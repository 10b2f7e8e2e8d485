// The functions of hiding.wgsl, for a driver that never takes an FMA apart. Each operation is an FMA
// with a number that the driver does not know, which costs nothing, so its operands need no hiding.
fn shield_$T(x: $T) -> $T { return x; }

fn shield_other_$T(x: $T) -> $T { return x; }

fn add_$T(a: $T, b: $T) -> $T { return fma(a, from_bits_$T($ONE), b); }

fn subtract_$T(a: $T, b: $T) -> $T { return fma(b, from_bits_$T($ONE | $SIGN), a); }

fn multiply_$T(a: $T, b: $T) -> $T { return fma(a, b, from_bits_$T($SIGN)); }
