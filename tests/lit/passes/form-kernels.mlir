// RUN: bide-opt %s --bide-form-kernels --split-input-file --verify-diagnostics | FileCheck %s

!t = tensor<32xf32>
!small = tensor<4xf32>
!matrix = tensor<4x8xf32>
!indices = tensor<4xi64>

// CHECK-LABEL: @views_become_addresses
// CHECK-NEXT: bide.kernel [1, 32](%arg0)
// CHECK: %[[X:.*]] = bide.load %{{.*}}[d1 floordiv 8 + (d1 mod 8) * 4]
// CHECK: %[[Y:.*]] = math.exp %[[X]] : f32
// CHECK: bide.store %[[Y]], %{{.*}}[d1]
func.func @views_become_addresses(%flat: !t) -> !t {
  %x = bide.reindex %flat[d0 + d1 * 4] : !t -> !matrix
  %e = math.exp %x : !matrix
  %y = bide.pack %e strides [8, 1] : !matrix -> !t
  return %y : !t
}

// CHECK-LABEL: @reductions
// CHECK: bide.kernel [4, 8]
// CHECK: %[[SUM:.*]] = bide.row_reduce sum
// CHECK: bide.store %[[SUM]], %{{.*}}[d0] {per_row}
// CHECK: bide.kernel [4, 8]{{.*}}chunk = 2
// CHECK: bide.column_reduce max
func.func @reductions(%flat: !t) -> (!small, tensor<16xf32>) {
  %x = bide.reindex %flat[d0 * 8 + d1] : !t -> !matrix
  %sum = bide.reduce sum %x over [1] : !matrix -> !small
  %y = bide.pack %sum strides [1] : !small -> !small
  %z = bide.partial_reduce max %x chunk 2 : !matrix -> tensor<16xf32>
  return %y, %z : !small, tensor<16xf32>
}

// CHECK-LABEL: @overlay_masks_its_source
// CHECK: %[[INSIDE:.*]] = bide.in_range [d1 - 3, 4]
// CHECK: %[[X:.*]] = bide.load %{{.*}}[d1 - 3] if %[[INSIDE]]
// CHECK: arith.select %[[INSIDE]], %[[X]]
func.func @overlay_masks_its_source(%x: !small, %background: !t) -> !t {
  %both = bide.overlay %x[d0 - 3] over %background : !small over !t
  %y = bide.pack %both strides [1] : !t -> !t
  return %y : !t
}

// CHECK-LABEL: @scatter_is_tied_to_its_base
// CHECK: bide.kernel [1, 4]({{.*}}, %arg2) attributes {ties = array<i64: 3>}
// CHECK: %[[AT:.*]] = bide.check_index %{{.*}} below [32]
// CHECK: bide.store %{{.*}}[d2](%[[AT]]) {accumulate}
func.func @scatter_is_tied_to_its_base(%x: !small, %i: !indices, %base: !t) -> !t {
  %code = arith.constant 0 : i64
  %at = bide.check_index %i below [32] code %code : !indices
  %y = bide.scatter %x into %base[d1](%at : !indices) {accumulate} : !small into !t
  return %y : !t
}

// CHECK-LABEL: @overlapping_scatter_stores_its_values_first
// CHECK: %[[VALUES:.*]] = bide.kernel [1, 4](%arg0)
// CHECK: bide.kernel [1, 4](%[[VALUES]], %arg0)
func.func @overlapping_scatter_stores_its_values_first(%base: !t) -> !t {
  %x = bide.reindex %base[d0] : !t -> !small
  %y = bide.scatter %x into %base[d0 + 1] : !small into !t
  return %y : !t
}

// CHECK-LABEL: @call_stays
// CHECK-NEXT: %[[Y:.*]] = bide.call "ones"
// CHECK-NEXT: return %[[Y]]
func.func @call_stays() -> !t {
  %y = bide.call "ones"() {layouts = [!bide.view<f32 [32] strides [1] offset 0>], node = 0} : () -> !t
  return %y : !t
}

// -----

func.func @not_decomposed() {
  // expected-error @below {{must be lowered before kernels are formed}}
  bide.aten "ones"() {} {node = 0} : () -> ()
  return
}

// -----

func.func @not_shaped(%x: tensor<8xf32>) -> tensor<f32> {
  // expected-error @below {{must be shaped and materialized before kernels are formed}}
  %y = bide.reduce sum %x over [0] : tensor<8xf32> -> tensor<f32>
  return %y : tensor<f32>
}
