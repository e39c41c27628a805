// RUN: bide-opt %s --bide-functionalize --bide-decompose --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: bide-opt %s --bide-functionalize --bide-decompose=cuda --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s --check-prefixes=CHECK,CUDA

!buffer = !bide.buffer<bf16, 8>
!all = !bide.view<bf16 [8] strides [1] offset 0>
!low = !bide.view<bf16 [4] strides [1] offset 0>
!high = !bide.view<bf16 [4] strides [1] offset 4>
#self = #bide.operand<0>
#second = #bide.operand<1>

// CHECK-LABEL: @add_with_alpha_rounds_once
// CHECK: %[[SUM:.*]] = math.fma {{.*}} : tensor<8xf32>
// CHECK: %[[ROUNDED:.*]] = arith.truncf %[[SUM]] : tensor<8xf32> to tensor<8xbf16>
// CHECK: bide.insert %[[ROUNDED]] into %arg0
func.func @add_with_alpha_rounds_once(%x: !buffer) -> !buffer {
  %v = bide.view %x : !buffer as !all
  bide.run "add_.Tensor"(%v, %v) into() {self = #self, other = #second, alpha = 3}
      {mutated = array<i32: 0>, node = 0} : (!all, !all) -> ()
  return %x : !buffer
}

// CHECK-LABEL: @cuda_divides_by_the_reciprocal
// CPU: arith.divf {{.*}} : tensor<8xf32>
// CPU-NOT: arith.mulf
// CUDA: arith.divf {{.*}} : tensor<f32>
// CUDA: arith.mulf {{.*}} : tensor<8xf32>
func.func @cuda_divides_by_the_reciprocal(%x: !buffer, %by: f64) -> !buffer {
  %v = bide.view %x : !buffer as !all
  bide.run "div_.Scalar"(%v, %by) into() {self = #self, other = #second}
      {mutated = array<i32: 0>, node = 0} : (!all, f64) -> ()
  return %x : !buffer
}

// CHECK-LABEL: @indices_are_checked
// CHECK: %[[NODE:.*]] = arith.constant 7 : i64
// CHECK: %[[INDEX:.*]] = bide.check_index %{{.*}} below [8] code %[[NODE]]
// CHECK: bide.reindex %{{.*}}[d1](%[[INDEX]]
!indices = !bide.view<i64 [8] strides [1] offset 0>
func.func @indices_are_checked(%x: !buffer, %i: !bide.buffer<i64, 8>, %y: !buffer) -> !buffer {
  %v = bide.view %x : !buffer as !all
  %at = bide.view %i : <i64, 8> as !indices
  %out = bide.view %y : !buffer as !all
  bide.run "gather"(%v, %at) into(%out) {self = #self, dim = 0, index = #second} {node = 7} : (!all, !indices) -> (!all)
  return %y : !buffer
}

// An opaque op, an op whose rule declines, and one with no rule keep their eager kernels.
// CHECK-LABEL: @eager_kernels
// CHECK-NEXT: %[[A:.*]] = bide.call "neg_"(%arg0) {{.*}}node = 0
// CHECK-NEXT: %[[B:.*]] = bide.call "round_.decimals"(%[[A]]) {{.*}}node = 1
// CHECK-NEXT: %[[C:.*]] = bide.call "unknown_"(%[[B]]) {{.*}}node = 2
// CHECK-NEXT: return %[[C]]
func.func @eager_kernels(%x: !buffer) -> !buffer {
  %v = bide.view %x : !buffer as !all
  bide.run "neg_"(%v) into() {self = #self} {mutated = array<i32: 0>, node = 0, opaque} : (!all) -> ()
  bide.run "round_.decimals"(%v) into() {self = #self, decimals = 2} {mutated = array<i32: 0>, node = 1} : (!all) -> ()
  bide.run "unknown_"(%v) into() {self = #self} {mutated = array<i32: 0>, node = 2} : (!all) -> ()
  return %x : !buffer
}

// CHECK-LABEL: @views_of_one_buffer_share_an_input
// CHECK-NEXT: %[[X:.*]] = bide.call "unknown_"(%arg0) {{.*}}mutated = array<i32: 0>{{.*}}sources = array<i32: 0, 0>
// CHECK-NEXT: return %[[X]]
func.func @views_of_one_buffer_share_an_input(%x: !buffer) -> !buffer {
  %low = bide.view %x : !buffer as !low
  %high = bide.view %x : !buffer as !high
  bide.run "unknown_"(%low, %high) into() {} {mutated = array<i32: 0, 1>, node = 0} : (!low, !high) -> ()
  return %x : !buffer
}

// -----

func.func @bare_input(%x: tensor<8xf32>) {
  // expected-error @below {{needs tensor inputs that come from extracts}}
  bide.aten "neg"(%x) {} {node = 0} : (tensor<8xf32>) -> ()
  return
}

// -----

func.func @bare_result() -> tensor<8xf32> {
  // expected-error @below {{needs results that each go to one insert}}
  %y = bide.aten "ones"() {} {node = 0} : () -> tensor<8xf32>
  return %y : tensor<8xf32>
}
