// RUN: bide-opt %s --bide-functionalize --split-input-file --verify-diagnostics | FileCheck %s

!buffer = !bide.buffer<f32, 8>
!all = !bide.view<f32 [8] strides [1] offset 0>
!odd = !bide.view<f32 [4] strides [2] offset 1>

// CHECK-LABEL: @new_result(%arg0: tensor<8xf32>) -> tensor<8xf32>
func.func @new_result(%x: !buffer) -> !buffer {
  // CHECK: %[[BLANK:.*]] = bide.undef
  %y = bide.alloc : !buffer
  %in = bide.view %x : !buffer as !all
  %out = bide.view %y : !buffer as !all
  // CHECK: %[[IN:.*]] = bide.extract %arg0
  // CHECK: %[[OUT:.*]] = bide.aten "neg"(%[[IN]])
  // CHECK: %[[Y:.*]] = bide.insert %[[OUT]] into %[[BLANK]]
  bide.run "neg"(%in) into(%out) {self = #bide.operand<0>} {node = 0} : (!all) -> (!all)
  // CHECK: return %[[Y]]
  return %y : !buffer
}

// A view that was made before a write sees that write, and the argument is the destination of the result.
// CHECK-LABEL: @aliases
// CHECK-SAME: {bide.destination = 0 : i64}
func.func @aliases(%x: !buffer) -> !buffer {
  %all = bide.view %x : !buffer as !all
  %odd = bide.view %x : !buffer as !odd
  // CHECK: %[[X1:.*]] = bide.insert %{{.*}} into %arg0 at {{.*}}[4] strides [2] offset 1
  bide.run "neg_"(%odd) into() {self = #bide.operand<0>} {mutated = array<i32: 0>, node = 0} : (!odd) -> ()
  // CHECK: bide.extract %[[X1]] at {{.*}}[8] strides [1] offset 0
  // CHECK: %[[X2:.*]] = bide.insert %{{.*}} into %[[X1]]
  bide.run "abs_"(%all) into() {self = #bide.operand<0>} {mutated = array<i32: 0>, node = 1} : (!all) -> ()
  // CHECK: return %[[X2]]
  return %x : !buffer
}

// CHECK-LABEL: @already_functional(%arg0: tensor<8xf32>) -> tensor<8xf32>
// CHECK-NEXT: %[[Y:.*]] = arith.negf %arg0
// CHECK-NEXT: return %[[Y]]
func.func @already_functional(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = arith.negf %x : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

!all = !bide.view<f32 [8] strides [1] offset 0>
func.func @unknown_buffer(%x: !all) {
  // expected-error @below {{takes a view whose buffer is unknown}}
  bide.run "neg_"(%x) into() {} {node = 0} : (!all) -> ()
  return
}
