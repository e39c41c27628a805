// RUN: bide-opt %s --bide-lower-math-gpu | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: bide-opt %s --bide-lower-math-cpu | FileCheck %s --check-prefixes=CHECK,CPU

// CHECK-LABEL: @library_functions
// GPU: llvm.call @__nv_log(
// GPU: llvm.call @__nv_fmod(
// CPU: llvm.call @log(
// CPU: llvm.call @fmod(
func.func @library_functions(%x: f64) -> f64 {
  %log = math.log %x : f64
  %y = arith.remf %log, %x : f64
  return %y : f64
}

// CHECK-LABEL: @exp
// GPU-COUNT-4: llvm.call @__nv_expf(
// CPU: math.fma {{.*}} : vector<4xf32>
// CHECK-NOT: {{llvm.call|math.exp}}
// CHECK: return
func.func @exp(%x: vector<4xf32>) -> vector<4xf32> {
  %y = math.exp %x : vector<4xf32>
  return %y : vector<4xf32>
}

// CHECK-LABEL: @erf
// GPU-COUNT-4: llvm.call @__nv_erff(
// CPU: math.copysign
// CPU: arith.select
// CHECK-NOT: {{llvm.call|math.erf}}
// CHECK: return
func.func @erf(%x: vector<4xf32>) -> vector<4xf32> {
  %y = math.erf %x : vector<4xf32>
  return %y : vector<4xf32>
}

// CHECK-LABEL: @select_of_bfloat16
// GPU: arith.select {{.*}} : bf16
// CPU: arith.select {{.*}} : i16
func.func @select_of_bfloat16(%which: i1, %a: bf16, %b: bf16) -> bf16 {
  %y = arith.select %which, %a, %b : bf16
  return %y : bf16
}

// CHECK-LABEL: @instructions_stay
// CHECK-NEXT: math.sqrt
// CHECK-NEXT: math.fma
// CHECK-NEXT: return
func.func @instructions_stay(%x: f32) -> f32 {
  %root = math.sqrt %x : f32
  %y = math.fma %root, %x, %x : f32
  return %y : f32
}
