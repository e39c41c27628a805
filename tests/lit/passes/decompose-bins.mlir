// RUN: bide-opt %s --bide-functionalize --bide-decompose | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: bide-opt %s --bide-functionalize --bide-decompose=cuda | FileCheck %s --check-prefixes=CHECK,CUDA

!narrow = !bide.buffer<f32, 6>
!wide = !bide.buffer<f32, 16>
!ends = !bide.buffer<i32, 3>
!x = !bide.view<f32 [2, 3] strides [3, 1] offset 0>
!y = !bide.view<f32 [2, 8] strides [8, 1] offset 0>
!bins = !bide.view<i32 [3] strides [1] offset 0>
!counts = !bide.view<f32 [6] strides [1] offset 0>
#first = #bide.operand<0>
#second = #bide.operand<1>
#third = #bide.operand<2>

// CHECK-LABEL: @replicate_with_nothing_to_fuse
// CPU-NOT: bide.call
// CUDA: bide.call "replicate"
func.func @replicate_with_nothing_to_fuse(%a: !narrow, %b: !ends, %c: !wide) -> !wide {
  %x = bide.view %a : !narrow as !x
  %bins = bide.view %b : !ends as !bins
  %y = bide.view %c : !wide as !y
  bide.run "replicate"(%x, %bins, %y) into() {x = #first, bins = #second, out = #third}
      {mutated = array<i32: 2>, node = 0} : (!x, !bins, !y) -> ()
  return %c : !wide
}

// CHECK-LABEL: @replicate_is_a_gather_for_its_reader
// CHECK-NOT: bide.call
// CHECK: bide.reindex %{{.*}}[d0, d2]({{.*}} -> tensor<2x8xf32>
// CHECK: arith.negf
func.func @replicate_is_a_gather_for_its_reader(%a: !narrow, %b: !ends, %c: !wide) -> !wide {
  %x = bide.view %a : !narrow as !x
  %bins = bide.view %b : !ends as !bins
  %y = bide.view %c : !wide as !y
  bide.run "replicate"(%x, %bins, %y) into() {x = #first, bins = #second, out = #third}
      {mutated = array<i32: 2>, node = 0} : (!x, !bins, !y) -> ()
  bide.run "neg_"(%y) into() {self = #first} {mutated = array<i32: 0>, node = 1} : (!y) -> ()
  return %c : !wide
}

// CHECK-LABEL: @sums_over_bins
// CPU: bide.scatter {{.*}} {accumulate}
// CUDA: bide.call "replicate_backward"
func.func @sums_over_bins(%a: !narrow, %b: !ends, %c: !wide) -> !narrow {
  %x = bide.view %a : !narrow as !x
  %bins = bide.view %b : !ends as !bins
  %y = bide.view %c : !wide as !y
  bide.run "replicate_backward"(%y, %bins, %x) into() {grad = #first, bins = #second, out = #third}
      {mutated = array<i32: 2>, node = 0} : (!y, !bins, !x) -> ()
  return %a : !narrow
}

// CHECK-LABEL: @histogram
// CPU: bide.call "histc"
// CUDA: arith.fptosi
// CUDA: bide.scatter {{.*}} {accumulate}
func.func @histogram(%c: !wide) -> !narrow {
  %y = bide.view %c : !wide as !y
  %a = bide.alloc : !narrow
  %counts = bide.view %a : !narrow as !counts
  bide.run "histc"(%y) into(%counts) {self = #first, bins = 6, min = -1, max = 2} {node = 0} : (!y) -> !counts
  return %a : !narrow
}
