// RUN: bide-opt %s --bide-simplify | FileCheck %s

!t = tensor<8xf32>
!half = tensor<8xbf16>
!matrix = tensor<2x4xf32>

// CHECK-LABEL: @shares_and_drops
// CHECK-NEXT: %[[E:.*]] = math.exp %arg0
// CHECK-NEXT: return %[[E]], %[[E]]
func.func @shares_and_drops(%x: !t) -> (!t, !t) {
  %a = math.exp %x : !t
  %dead = math.log %a : !t
  %b = math.exp %x : !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: @folds_constants
// CHECK-NEXT: return %arg0
func.func @folds_constants(%x: !t) -> !t {
  %number = arith.constant 0.5 : f32
  %half = bide.splat %number : f32 -> !t
  %one = arith.addf %half, %half : !t
  %y = arith.mulf %x, %one : !t
  return %y : !t
}

// CHECK-LABEL: @undoes_reshapes_and_widening
// CHECK-NEXT: return %arg0, %arg0, %arg1
func.func @undoes_reshapes_and_widening(%x: !t, %h: !half) -> (!t, !t, !half) {
  %matrix = bide.reindex %x[d0 * 4 + d1] : !t -> !matrix
  %flat = bide.reindex %matrix[d0 floordiv 4, d0 mod 4] : !matrix -> !t
  %packed = bide.pack %matrix strides [4, 1] : !matrix -> !t
  %wide = arith.extf %h : !half to !t
  %narrow = arith.truncf %wide : !t to !half
  return %flat, %packed, %narrow : !t, !t, !half
}

// NaN, negative zero and rounding would show these rewrites.
// CHECK-LABEL: @keeps_every_bit
// CHECK: arith.mulf
// CHECK: arith.addf
// CHECK: arith.truncf
// CHECK: arith.extf
func.func @keeps_every_bit(%x: !t) -> !t {
  %number = arith.constant 0.0 : f32
  %zero = bide.splat %number : f32 -> !t
  %product = arith.mulf %x, %zero : !t
  %sum = arith.addf %product, %zero : !t
  %narrow = arith.truncf %sum : !t to !half
  %wide = arith.extf %narrow : !half to !t
  return %wide : !t
}

// CHECK-LABEL: @keeps_a_transposing_pack
// CHECK: bide.pack %{{.*}} strides [1, 2]
func.func @keeps_a_transposing_pack(%x: !t) -> !t {
  %matrix = bide.reindex %x[d0 * 4 + d1] : !t -> !matrix
  %y = bide.pack %matrix strides [1, 2] : !matrix -> !t
  return %y : !t
}

// CHECK-LABEL: @keeps_blank_memory_apart
// CHECK-COUNT-2: bide.undef
func.func @keeps_blank_memory_apart() -> (!t, !t) {
  %a = bide.undef : !t
  %b = bide.undef : !t
  return %a, %b : !t, !t
}
