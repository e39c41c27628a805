// RUN: bide-opt %s --bide-form-kernels --bide-update-in-place | FileCheck %s --check-prefixes=CHECK,CPU --implicit-check-not=bide.copy
// RUN: bide-opt %s --bide-form-kernels --bide-update-in-place=gpu | FileCheck %s --check-prefixes=CHECK,GPU --implicit-check-not=bide.copy

!t = tensor<64xf32>
!large = tensor<65536xf32>
!all = !bide.view<f32 [64] strides [1] offset 0>

// CHECK-LABEL: @small_before_a_call
// CPU: bide.kernel {{.*}}destinations = array<i64: 0>
// GPU-NOT: destinations
// CHECK: bide.call
// CHECK: bide.kernel {{.*}}destinations = array<i64: 1>
// GPU: bide.copy %{{.*}} {destination = 0 : i64}
func.func @small_before_a_call(%x: !t, %y: !t) -> (!t {bide.destination = 0}, !t {bide.destination = 1}) {
  %negated = arith.negf %x : !t
  %before = bide.pack %negated strides [1] : !t -> !t
  %sorted = bide.call "sort"(%before) {layouts = [!all, !all], node = 0} : (!t) -> !t
  %sum = arith.addf %y, %sorted : !t
  %after = bide.pack %sum strides [1] : !t -> !t
  return %before, %after : !t, !t
}

// Nothing is gained once a large update has been made.
// CHECK-LABEL: @small_after_a_large_one
// CHECK: bide.kernel {{.*}}destinations = array<i64: 0>
// CHECK: bide.kernel {{.*}}destinations = array<i64: 1>
// CHECK: bide.call
func.func @small_after_a_large_one(%x: !large, %y: !t) -> (!large {bide.destination = 0}, !t {bide.destination = 1}, !t) {
  %negated = arith.negf %x : !large
  %first = bide.pack %negated strides [1] : !large -> !large
  %e = math.exp %y : !t
  %second = bide.pack %e strides [1] : !t -> !t
  %sorted = bide.call "sort"(%second) {layouts = [!all, !all], node = 0} : (!t) -> !t
  return %first, %second, %sorted : !large, !t, !t
}
