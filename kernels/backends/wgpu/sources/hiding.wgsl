// Arithmetic that a driver cannot rewrite, for any driver: operands are hidden.
fn shield_$T(x: $T) -> $T { return hide_$T(x); }

// For a second operand, which may equal the first.
fn shield_other_$T(x: $T) -> $T { return disguise_$T(x); }

fn add_$T(a: $T, b: $T) -> $T { return a + b; }

fn subtract_$T(a: $T, b: $T) -> $T { return a - b; }

fn multiply_$T(a: $T, b: $T) -> $T { return a * b; }
