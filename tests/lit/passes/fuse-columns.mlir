// RUN: bide-opt %s --bide-form-kernels --bide-fuse=gpu | FileCheck %s --implicit-check-not=bide.kernel

!t = tensor<4096xf32>
!sums = tensor<32xf32>
!matrix = tensor<128x32xf32>

// CHECK-LABEL: @loop_joins_the_sums_of_its_columns
// CHECK: bide.kernel [32, 128]
// CHECK: %[[X:.*]] = bide.load %{{.*}}[d0 + d1 * 32]
// CHECK: %[[SUM:.*]] = bide.row_reduce sum %[[X]]
// CHECK: %[[Y:.*]] = arith.divf %[[X]], %[[SUM]]
// CHECK: bide.store %[[Y]], %{{.*}}[d0 + d1 * 32]
func.func @loop_joins_the_sums_of_its_columns(%flat: !t) -> !t {
  %columns = bide.reindex %flat[d0 + d1 * 32] : !t -> tensor<32x128xf32>
  %sum = bide.reduce sum %columns over [1] : tensor<32x128xf32> -> !sums
  %stored = bide.pack %sum strides [1] : !sums -> !sums
  %x = bide.reindex %flat[d0 * 32 + d1] : !t -> !matrix
  %spread = bide.reindex %stored[d1] : !sums -> !matrix
  %y = arith.divf %x, %spread : !matrix
  %result = bide.pack %y strides [32, 1] : !matrix -> !t
  return %result : !t
}

// CHECK-LABEL: @loop_reads_the_sums_of_other_columns
// CHECK-COUNT-2: bide.kernel
func.func @loop_reads_the_sums_of_other_columns(%flat: !t) -> !t {
  %columns = bide.reindex %flat[d0 + d1 * 32] : !t -> tensor<32x128xf32>
  %sum = bide.reduce sum %columns over [1] : tensor<32x128xf32> -> !sums
  %stored = bide.pack %sum strides [1] : !sums -> !sums
  %x = bide.reindex %flat[d0 * 32 + d1] : !t -> !matrix
  %spread = bide.reindex %stored[31 - d1] : !sums -> !matrix
  %y = arith.divf %x, %spread : !matrix
  %result = bide.pack %y strides [32, 1] : !matrix -> !t
  return %result : !t
}
