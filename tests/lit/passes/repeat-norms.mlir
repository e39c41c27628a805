// RUN: bide-opt %s --bide-materialize --bide-form-kernels --bide-fuse=gpu --bide-repeat-norms | FileCheck %s

!x = tensor<2x256xf32>
!flat = tensor<512xf32>
!terms = tensor<256x256xf32>

// CHECK-LABEL: @product
// CHECK: bide.kernel [256, 256]
// CHECK: %[[X:.*]] = bide.load %{{.*}}[d1 + (d0 floordiv 128) * 256]
// CHECK: bide.row_reduce max %[[X]]
// CHECK: bide.row_reduce sum
// CHECK-NOT: bide.kernel
// CHECK: return
func.func @product(%flat: !flat, %w: tensor<32768xf32>) -> tensor<256xf32> {
  %x = bide.reindex %flat[d0 * 256 + d1] : !flat -> !x
  %maxima = bide.reduce max %x over [1] : !x -> tensor<2xf32>
  %maximum = bide.reindex %maxima[d0] : tensor<2xf32> -> !x
  %scaled = arith.divf %x, %maximum : !x
  %norm = bide.pack %scaled strides [256, 1] : !x -> !flat
  %left = bide.reindex %norm[(d0 floordiv 128) * 256 + d1] : !flat -> !terms
  %right = bide.reindex %w[(d0 mod 128) * 256 + d1] : tensor<32768xf32> -> !terms
  %terms = arith.mulf %left, %right : !terms
  %sums = bide.reduce sum %terms over [1] : !terms -> tensor<256xf32>
  %result = bide.pack %sums strides [1] : tensor<256xf32> -> tensor<256xf32>
  return %result : tensor<256xf32>
}

// CHECK-LABEL: @read_at_other_columns
// CHECK: bide.kernel [2, 256]
// CHECK: bide.kernel [256, 256]
// CHECK-NOT: row_reduce max
func.func @read_at_other_columns(%flat: !flat) -> tensor<256xf32> {
  %x = bide.reindex %flat[d0 * 256 + d1] : !flat -> !x
  %maxima = bide.reduce max %x over [1] : !x -> tensor<2xf32>
  %maximum = bide.reindex %maxima[d0] : tensor<2xf32> -> !x
  %scaled = arith.divf %x, %maximum : !x
  %norm = bide.pack %scaled strides [256, 1] : !x -> !flat
  %terms = bide.reindex %norm[d0 + d1] : !flat -> !terms
  %sums = bide.reduce sum %terms over [1] : !terms -> tensor<256xf32>
  %result = bide.pack %sums strides [1] : tensor<256xf32> -> tensor<256xf32>
  return %result : tensor<256xf32>
}
