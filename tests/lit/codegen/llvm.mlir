// From a trace to host code, whatever the host's vector width.
// RUN: irdump --stage llvm --target cpu %s | FileCheck %s --implicit-check-not=fmuladd
// RUN: bide-opt %s --bide-compile-cpu | FileCheck %s --check-prefix=FUSED --implicit-check-not=bide.kernel
// RUN: bide-opt %s --bide-compile-gpu | FileCheck %s --check-prefix=FUSED --implicit-check-not=bide.kernel

// FUSED: bide.kernel {{.*}}destinations = array<i64: 0>

!buffer = !bide.buffer<f32, 4096>
!all = !bide.view<f32 [4096] strides [1] offset 0>

// One kernel, in which each op still rounds by itself.
// CHECK: define void @bide_loop_mul_add_{{[0-9a-f]+}}(ptr
// CHECK: %[[X:.*]] = load <[[LANES:[0-9]+]] x float>
// CHECK: %[[SQUARE:.*]] = fmul <[[LANES]] x float> %[[X]], %[[X]]
// CHECK: %[[SUM:.*]] = fadd <[[LANES]] x float> %[[SQUARE]], %[[SQUARE]]
// CHECK: store <[[LANES]] x float> %[[SUM]]
// CHECK-NOT: define
func.func @graph(%x: !buffer) -> !buffer {
  %v = bide.view %x : !buffer as !all
  bide.run "mul_.Tensor"(%v, %v) into() {self = #bide.operand<0>, other = #bide.operand<1>}
      {mutated = array<i32: 0>, node = 0} : (!all, !all) -> ()
  bide.run "add_.Tensor"(%v, %v) into() {self = #bide.operand<0>, other = #bide.operand<1>}
      {mutated = array<i32: 0>, node = 1} : (!all, !all) -> ()
  return %x : !buffer
}
