// RUN: bide-opt %s --bide-form-kernels --bide-lower-peak="large-bytes=1024" \
// RUN:   | FileCheck %s --check-prefixes=CHECK,ROOMY --implicit-check-not=bide.kernel
// RUN: bide-opt %s --bide-form-kernels --bide-lower-peak="large-bytes=1024 limit=0" \
// RUN:   | FileCheck %s --check-prefixes=CHECK,SHORT --implicit-check-not=bide.kernel

!t = tensor<1024xf32>
!large = tensor<8192xf32>
!all = !bide.view<f32 [1024] strides [1] offset 0>
!wide = !bide.view<f32 [8192] strides [1] offset 0>

// CHECK-LABEL: @kernel_moves_past_the_peak
// CHECK: bide.call "sum"
// CHECK: bide.kernel
// CHECK: bide.call "add"
func.func @kernel_moves_past_the_peak(%x: !t) -> !t {
  %e = math.exp %x : !t
  %early = bide.pack %e strides [1] : !t -> !t
  %large = bide.call "repeat"(%x) {layouts = [!all, !wide], node = 0} : (!t) -> !large
  %small = bide.call "sum"(%large) {layouts = [!wide, !all], node = 1} : (!large) -> !t
  %y = bide.call "add"(%small, %early) {layouts = [!all, !all, !all], node = 2} : (!t, !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @value_is_made_again_only_if_memory_is_short
// CHECK: %[[FIRST:.*]] = bide.kernel
// CHECK: %[[SMALL:.*]] = bide.call "sum"
// ROOMY: bide.call "add"(%[[SMALL]], %[[FIRST]])
// SHORT: %[[AGAIN:.*]] = bide.kernel
// SHORT: math.exp
// SHORT: bide.call "add"(%[[SMALL]], %[[AGAIN]])
func.func @value_is_made_again_only_if_memory_is_short(%x: !t) -> !t {
  %e = math.exp %x : !t
  %saved = bide.pack %e strides [1] : !t -> !t
  %sorted = bide.call "sort"(%saved) {layouts = [!all, !all], node = 0} : (!t) -> !t
  %large = bide.call "repeat"(%sorted) {layouts = [!all, !wide], node = 1} : (!t) -> !large
  %small = bide.call "sum"(%large) {layouts = [!wide, !all], node = 2} : (!large) -> !t
  %y = bide.call "add"(%small, %saved) {layouts = [!all, !all, !all], node = 3} : (!t, !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @source_is_overwritten_meanwhile
// CHECK: bide.kernel
// CHECK: bide.call "relu_"
func.func @source_is_overwritten_meanwhile(%x: !t) -> (!t {bide.destination = 0}, !t) {
  %e = math.exp %x : !t
  %early = bide.pack %e strides [1] : !t -> !t
  %new = bide.call "relu_"(%x) {layouts = [!all], mutated = array<i32: 0>, node = 0} : (!t) -> !t
  %large = bide.call "repeat"(%new) {layouts = [!all, !wide], node = 1} : (!t) -> !large
  %small = bide.call "sum"(%large) {layouts = [!wide, !all], node = 2} : (!large) -> !t
  %y = bide.call "add"(%small, %early) {layouts = [!all, !all, !all], node = 3} : (!t, !t) -> !t
  return %new, %y : !t, !t
}

// CHECK-LABEL: @samples_are_taken_before_the_overwrite
// CHECK: bide.kernel [1, 8]
// CHECK: bide.kernel [1, 8192]{{.*}}ties = array<i64: 0>
func.func @samples_are_taken_before_the_overwrite(%x: !t) -> (!t, tensor<8xf32>) {
  %large = bide.call "repeat"(%x) {layouts = [!all, !wide], node = 0} : (!t) -> !large
  %e = math.exp %large : !large
  %stored = bide.pack %e strides [1] : !large -> !large
  %some = bide.reindex %large[d0 * 1024] : !large -> tensor<8xf32>
  %samples = bide.pack %some strides [1] : tensor<8xf32> -> tensor<8xf32>
  %y = bide.call "sum"(%stored) {layouts = [!wide, !all], node = 1} : (!large) -> !t
  return %y, %samples : !t, tensor<8xf32>
}

// CHECK-LABEL: @reads_other_positions
// CHECK: bide.kernel {{.*}}ties = array<i64: -1>
func.func @reads_other_positions(%x: !t) -> !t {
  %large = bide.call "repeat"(%x) {layouts = [!all, !wide], node = 0} : (!t) -> !large
  %reversed = bide.reindex %large[8191 - d0] : !large -> !large
  %stored = bide.pack %reversed strides [1] : !large -> !large
  %y = bide.call "sum"(%stored) {layouts = [!wide, !all], node = 1} : (!large) -> !t
  return %y : !t
}
