// Malformed types and expressions.
// RUN: bide-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{a view holds numbers, not 'index'}}
!type = !bide.view<index [] strides [] offset 0>
// -----
// expected-error @below {{a view of rank 2 cannot have 1 strides}}
!type = !bide.view<f32 [2, 4] strides [1] offset 0>
// -----
// expected-error @below {{'d0' is not a valid size, stride or offset}}
!type = !bide.view<f32 [d0] strides [1] offset 0>
// -----
// expected-error @below {{'-1' is not a valid size, stride or offset}}
!type = !bide.view<f32 [2] strides [1] offset -1>
// -----
func.func @f() {
  // expected-error @below {{expected a dimension (d0) or a symbol (s0), not 'n'}}
  bide.index [n] : i64
}
// -----
func.func @f() {
  // expected-error @below {{not 'd9999999'}}
  bide.index [d9999999] : i64
}
// -----
func.func @f() {
  // expected-error @below {{cannot divide by 0}}
  bide.index [d0 floordiv 0] : i64
}
// -----
func.func @f() {
  // expected-error @below {{cannot divide by d1}}
  bide.index [s0 mod d1] : i64
}
// -----
func.func @f() {
  // expected-error @below {{expected integer value}}
  bide.index [d0 +] : i64
}
// -----
func.func @f() {
  // expected-error @below {{expected ')'}}
  bide.index [(d0 d1)] : i64
}
// -----
func.func @f() {
  // expected-error @below {{expected '['}}
  bide.index d0 : i64
}
// -----
func.func @f() {
  // expected-error @below {{expression nests deeper than 64}}
  bide.index [-----------------------------------------------------------------1] : i64
}
// -----
func.func @f() {
  // expected-error @below {{more terms than 1024}}
  bide.index [(s0+s1+s2+s3+s4+s5) * (s6+s7+s8+s9+s10+s11) * (d0+d1+d2+d3+d4+d5) * (d6+d7+d8+d9+d10+d11)] : i64
}
