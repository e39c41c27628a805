// RUN: bide-opt %s --bide-materialize --bide-form-kernels --bide-fuse | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: bide-opt %s --bide-materialize --bide-form-kernels --bide-fuse=gpu | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: bide-opt %s --bide-materialize --bide-form-kernels --bide-fuse="gpu explain" --mlir-disable-threading -o /dev/null 2>&1 \
// RUN:   | FileCheck %s --check-prefix=WHY

!t = tensor<262144xf32>
!all = !bide.view<f32 [262144] strides [1] offset 0>

// On a GPU, the first kernel must not wait for a number that comes with a much later op.
// CHECK-LABEL: @sibling_with_a_late_argument
// CHECK: math.exp
// CPU: arith.mulf
// CHECK-COUNT-4: bide.call
// GPU: arith.mulf
func.func @sibling_with_a_late_argument(%x: !t, %late: f32) -> (!t, !t) {
  %e = math.exp %x : !t
  %first = bide.pack %e strides [1] : !t -> !t
  %c0 = bide.call "f"(%first) {layouts = [!all, !all], node = 0} : (!t) -> !t
  %c1 = bide.call "f"(%c0) {layouts = [!all, !all], node = 1} : (!t) -> !t
  %c2 = bide.call "f"(%c1) {layouts = [!all, !all], node = 2} : (!t) -> !t
  %c3 = bide.call "f"(%c2) {layouts = [!all, !all], node = 3} : (!t) -> !t
  %factor = bide.splat %late : f32 -> !t
  %product = arith.mulf %x, %factor : !t
  %second = bide.pack %product strides [1] : !t -> !t
  return %c3, %second : !t, !t
}

// Materialize stores the sum so far, and fusion must not undo that.
// CHECK-LABEL: @long_sum_frees_its_terms
// CHECK-COUNT-6: bide.call
// CHECK-NEXT: bide.kernel
// CHECK: bide.call
// CHECK: bide.kernel
// WHY: remark: not fused: waiting would hold too much memory
func.func @long_sum_frees_its_terms(%x: !t) -> !t {
  %c0 = bide.call "f"(%x) {layouts = [!all, !all], node = 0} : (!t) -> !t
  %c1 = bide.call "f"(%x) {layouts = [!all, !all], node = 1} : (!t) -> !t
  %s1 = arith.addf %c0, %c1 : !t
  %c2 = bide.call "f"(%x) {layouts = [!all, !all], node = 2} : (!t) -> !t
  %s2 = arith.addf %s1, %c2 : !t
  %c3 = bide.call "f"(%x) {layouts = [!all, !all], node = 3} : (!t) -> !t
  %s3 = arith.addf %s2, %c3 : !t
  %c4 = bide.call "f"(%x) {layouts = [!all, !all], node = 4} : (!t) -> !t
  %s4 = arith.addf %s3, %c4 : !t
  %c5 = bide.call "f"(%x) {layouts = [!all, !all], node = 5} : (!t) -> !t
  %s5 = arith.addf %s4, %c5 : !t
  %c6 = bide.call "f"(%x) {layouts = [!all, !all], node = 6} : (!t) -> !t
  %s6 = arith.addf %s5, %c6 : !t
  %sum = bide.pack %s6 strides [1] : !t -> !t
  return %sum : !t
}

!small = tensor<64xf32>
!few = !bide.view<f32 [64] strides [1] offset 0>

// A launch that overwrites an input cannot be made early, so on a GPU it must not hold up the call.
// CHECK-LABEL: @running_statistic
// CPU: math.exp
// CHECK: bide.call
// GPU: math.exp
// WHY: remark: not fused: an update of an argument waits until the end
func.func @running_statistic(%x: !small, %state: !small) -> (!small, !small {bide.destination = 1}) {
  %negated = arith.negf %x : !small
  %first = bide.pack %negated strides [1] : !small -> !small
  %e = math.exp %x : !small
  %updated = bide.pack %e strides [1] : !small -> !small
  %y = bide.call "f"(%first) {layouts = [!few, !few], node = 0} : (!small) -> !small
  return %y, %updated : !small, !small
}
