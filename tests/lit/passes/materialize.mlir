// RUN: bide-opt %s --bide-materialize | FileCheck %s

!t = tensor<1024xf32>
!matrix = tensor<64x1024xf32>

// CHECK-LABEL: @reduction_is_stored
// CHECK: %[[SUM:.*]] = bide.reduce
// CHECK: %[[STORED:.*]] = bide.pack %[[SUM]]
// CHECK: %[[READ:.*]] = bide.reindex %[[STORED]]
// CHECK: math.sqrt %[[READ]]
func.func @reduction_is_stored(%flat: !t) -> tensor<4xf32> {
  %x = bide.reindex %flat[d0 * 256 + d1] : !t -> tensor<4x256xf32>
  %sum = bide.reduce sum %x over [1] : tensor<4x256xf32> -> tensor<4xf32>
  %root = math.sqrt %sum : tensor<4xf32>
  %y = bide.pack %root strides [1] : tensor<4xf32> -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @costly_broadcast_is_stored
// CHECK: %[[E:.*]] = math.exp
// CHECK-NEXT: bide.pack %[[E]]
func.func @costly_broadcast_is_stored(%x: !t) -> tensor<65536xf32> {
  %e = math.exp %x : !t
  %wide = bide.reindex %e[d1] : !t -> !matrix
  %y = bide.pack %wide strides [1024, 1] : !matrix -> tensor<65536xf32>
  return %y : tensor<65536xf32>
}

// CHECK-LABEL: @shared_value_of_many_inputs_is_stored
// CHECK: %[[SUM:.*]] = math.fma
// CHECK-NEXT: bide.pack %[[SUM]]
func.func @shared_value_of_many_inputs_is_stored(%a: !t, %b: !t, %c: !t) -> (!t, !t) {
  %sum = math.fma %a, %b, %c : !t
  %negated = arith.negf %sum : !t
  %size = math.absf %sum : !t
  %y = bide.pack %negated strides [1] : !t -> !t
  %z = bide.pack %size strides [1] : !t -> !t
  return %y, %z : !t, !t
}

// CHECK-LABEL: @value_is_stored_before_its_input_changes
// CHECK: %[[OLD:.*]] = arith.negf %arg0
// CHECK-NEXT: bide.pack %[[OLD]]
func.func @value_is_stored_before_its_input_changes(%x: !t) -> (!t {bide.destination = 0}, !t) {
  %old = arith.negf %x : !t
  %size = math.absf %x : !t
  %updated = bide.pack %size strides [1] : !t -> !t
  %late = math.sqrt %old : !t
  %y = bide.pack %late strides [1] : !t -> !t
  return %updated, %y : !t, !t
}

// CHECK-LABEL: @cheap_shared_value_is_recomputed
// CHECK: %[[CHEAP:.*]] = arith.negf %arg0
// CHECK-NOT: bide.pack %[[CHEAP]]
// CHECK: math.exp %[[CHEAP]]
// CHECK: math.sqrt %[[CHEAP]]
func.func @cheap_shared_value_is_recomputed(%x: !t) -> (!t, !t) {
  %cheap = arith.negf %x : !t
  %e = math.exp %cheap : !t
  %root = math.sqrt %cheap : !t
  %y = bide.pack %e strides [1] : !t -> !t
  %z = bide.pack %root strides [1] : !t -> !t
  return %y, %z : !t, !t
}

// CHECK-LABEL: @shared_mask_is_stored_before_it_is_widened
// CHECK: %[[MASK:.*]] = arith.cmpf
// CHECK-NEXT: bide.pack %[[MASK]]
func.func @shared_mask_is_stored_before_it_is_widened(%a: !t, %b: !t) -> (!t, !t) {
  %mask = arith.cmpf olt, %a, %b : !t
  %factor = arith.uitofp %mask : tensor<1024xi1> to !t
  %e = math.exp %factor : !t
  %root = math.sqrt %factor : !t
  %y = bide.pack %e strides [1] : !t -> !t
  %z = bide.pack %root strides [1] : !t -> !t
  return %y, %z : !t, !t
}

// CHECK-LABEL: @random_value_is_stored_before_it_is_broadcast
// CHECK: %[[NOISE:.*]] = arith.bitcast
// CHECK-NEXT: bide.pack %[[NOISE]]
func.func @random_value_is_stored_before_it_is_broadcast(%seed: i64) -> tensor<65536xf32> {
  %bits = bide.philox %seed, %seed [d0, 0, 0] : tensor<1024xi32>
  %noise = arith.bitcast %bits : tensor<1024xi32> to !t
  %wide = bide.reindex %noise[d1] : !t -> !matrix
  %y = bide.pack %wide strides [1024, 1] : !matrix -> tensor<65536xf32>
  return %y : tensor<65536xf32>
}

// CHECK-LABEL: @newest_operand_decides_the_layout
// CHECK: %[[SUM:.*]] = arith.addf
// CHECK-NEXT: bide.pack %[[SUM]] strides [1, 64]
func.func @newest_operand_decides_the_layout(%old: tensor<65536xf32>) -> (tensor<65536xf32>, tensor<65536xf32>) {
  %new = bide.copy %old : tensor<65536xf32>
  %by_rows = bide.reindex %old[d0 * 1024 + d1] : tensor<65536xf32> -> !matrix
  %by_columns = bide.reindex %new[d0 + d1 * 64] : tensor<65536xf32> -> !matrix
  %sum = arith.addf %by_rows, %by_columns : !matrix
  %e = math.exp %sum : !matrix
  %root = math.sqrt %sum : !matrix
  %y = bide.pack %e strides [1, 64] : !matrix -> tensor<65536xf32>
  %z = bide.pack %root strides [1, 64] : !matrix -> tensor<65536xf32>
  return %y, %z : tensor<65536xf32>, tensor<65536xf32>
}

!call = !bide.view<f32 [1024] strides [1] offset 0>

// The backward pass of a norm and a ReLU reads x in any case, so it stores and loads nothing for the mask.
// CHECK-LABEL: @mask_is_made_again_from_what_is_read_anyway
// CHECK: %[[RELU:.*]] = arith.maximumf
// CHECK: arith.cmpf ogt, %[[RELU]]
// CHECK: %[[MASKED:.*]] = arith.select
// CHECK-NOT: bide.pack %[[MASKED]]
// CHECK: arith.mulf %[[MASKED]]
func.func @mask_is_made_again_from_what_is_read_anyway(%input: !t, %zero: f32) -> (!t, !t) {
  %zeros = bide.splat %zero : f32 -> !t
  %flat = bide.call "first"(%input) {layouts = [!call, !call], node = 0} : (!t) -> !t
  %x = bide.reindex %flat[d0] : !t -> tensor<1024x1xf32>
  %row = bide.reindex %x[d0, 0] : tensor<1024x1xf32> -> !t
  %relu = arith.maximumf %row, %zeros : !t
  %stored = bide.pack %relu strides [1] : !t -> !t
  %grad = bide.call "second"(%stored) {layouts = [!call, !call], node = 1} : (!t) -> !t
  %mask = arith.cmpf ogt, %relu, %zeros : !t
  %masked = arith.select %mask, %grad, %zeros : tensor<1024xi1>, !t
  %negated = arith.negf %masked : !t
  %product = arith.mulf %masked, %row : !t
  %y = bide.pack %negated strides [1] : !t -> !t
  %z = bide.pack %product strides [1] : !t -> !t
  return %y, %z : !t, !t
}
