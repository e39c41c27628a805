// RUN: bide-opt %s --bide-resolve-views | FileCheck %s

!flat = tensor<64xf32>
!matrix = tensor<4x16xf32>
!rows = !bide.view<f32 [4, 16] strides [16, 1] offset 0>
!transposed = !bide.view<f32 [16, 4] strides [1, 16] offset 0>

// CHECK-LABEL: @read_of_memory
// CHECK-NEXT: bide.reindex %arg0[d0 * 2 + s0 + 1] : tensor<64xf32> -> tensor<4xf32>
func.func @read_of_memory(%x: !flat) -> tensor<4xf32> {
  %y = bide.extract %x at !bide.view<f32 [4] strides [2] offset s0 + 1> : !flat -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @reads_of_a_whole_write
// CHECK-DAG: %[[PACK:.*]] = bide.pack %arg0 strides [16, 1]
// CHECK-DAG: %[[FLIPPED:.*]] = bide.reindex %arg0[d1, d0]
// CHECK: return %[[PACK]], %arg0, %[[FLIPPED]]
func.func @reads_of_a_whole_write(%x: !matrix, %base: !flat) -> (!flat, !matrix, tensor<16x4xf32>) {
  %flat = bide.insert %x into %base at !rows : !matrix into !flat
  %same = bide.extract %flat at !rows : !flat -> !matrix
  %flipped = bide.extract %flat at !transposed : !flat -> tensor<16x4xf32>
  return %flat, %same, %flipped : !flat, !matrix, tensor<16x4xf32>
}

// CHECK-LABEL: @large_box
// CHECK: %[[BOTH:.*]] = bide.overlay %arg0[d0, d1 - 3] over
// CHECK: bide.pack %[[BOTH]]
func.func @large_box(%x: tensor<4x12xf32>, %base: !flat) -> !flat {
  %y = bide.insert %x into %base at !bide.view<f32 [4, 12] strides [16, 1] offset 3> : tensor<4x12xf32> into !flat
  return %y : !flat
}

// The argument's other elements must not be stored.
// CHECK-LABEL: @large_box_of_a_destination
// CHECK-NEXT: bide.scatter %arg0 into %arg1[d0 * 16 + d1 + 3]
func.func @large_box_of_a_destination(%x: tensor<4x12xf32>, %base: !flat) -> (!flat {bide.destination = 1}) {
  %y = bide.insert %x into %base at !bide.view<f32 [4, 12] strides [16, 1] offset 3> : tensor<4x12xf32> into !flat
  return %y : !flat
}

// CHECK-LABEL: @large_box_before_a_whole_write
// CHECK-NOT: bide.scatter
// CHECK: bide.overlay
func.func @large_box_before_a_whole_write(%x: tensor<4x12xf32>, %base: !flat) -> (!flat {bide.destination = 1}) {
  %y = bide.insert %x into %base at !bide.view<f32 [4, 12] strides [16, 1] offset 3> : tensor<4x12xf32> into !flat
  %all = bide.extract %y at !rows : !flat -> !matrix
  %negated = arith.negf %all : !matrix
  %z = bide.insert %negated into %y at !rows : !matrix into !flat
  return %z : !flat
}

// CHECK-LABEL: @small_write
// CHECK-NEXT: bide.scatter %arg0 into %arg1[d0 * 16 + 5]
func.func @small_write(%x: tensor<2xf32>, %base: !flat) -> !flat {
  %y = bide.insert %x into %base at !bide.view<f32 [2] strides [16] offset 5> : tensor<2xf32> into !flat
  return %y : !flat
}

// CHECK-LABEL: @empty_write
// CHECK-NEXT: return %arg1
func.func @empty_write(%x: tensor<0xf32>, %base: !flat) -> !flat {
  %y = bide.insert %x into %base at !bide.view<f32 [0] strides [1] offset 0> : tensor<0xf32> into !flat
  return %y : !flat
}

// A partial write stays when another part is read.
// CHECK-LABEL: @read_past_a_partial_write
// CHECK-NEXT: %[[WRITTEN:.*]] = bide.scatter %arg0 into %arg1
// CHECK-NEXT: bide.reindex %[[WRITTEN]][d0 + 1]
func.func @read_past_a_partial_write(%x: tensor<2xf32>, %base: !flat) -> tensor<2xf32> {
  %flat = bide.insert %x into %base at !bide.view<f32 [2] strides [1] offset 0> : tensor<2xf32> into !flat
  %y = bide.extract %flat at !bide.view<f32 [2] strides [1] offset 1> : !flat -> tensor<2xf32>
  return %y : tensor<2xf32>
}
