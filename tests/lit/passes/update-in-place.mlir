// RUN: bide-opt %s --bide-form-kernels --bide-update-in-place | FileCheck %s --implicit-check-not=bide.copy

!t = tensor<64xf32>
!small = tensor<4xf32>
!all = !bide.view<f32 [64] strides [1] offset 0>

// CHECK-LABEL: @straight_destination
// CHECK: bide.kernel {{.*}}destinations = array<i64: 0>
func.func @straight_destination(%x: !t) -> (!t {bide.destination = 0}) {
  %negated = arith.negf %x : !t
  %y = bide.pack %negated strides [1] : !t -> !t
  return %y : !t
}

// CHECK-LABEL: @reads_other_positions
// CHECK-NOT: destinations
// CHECK: bide.copy %{{.*}} {destination = 0 : i64}
func.func @reads_other_positions(%x: !t) -> (!t {bide.destination = 0}) {
  %reversed = bide.reindex %x[63 - d0] : !t -> !t
  %y = bide.pack %reversed strides [1] : !t -> !t
  return %y : !t
}

// CHECK-LABEL: @old_value_is_needed_later
// CHECK-NOT: destinations
// CHECK: bide.call
// CHECK: bide.copy %{{.*}} {destination = 0 : i64}
func.func @old_value_is_needed_later(%x: !t) -> (!t {bide.destination = 0}, !t) {
  %negated = arith.negf %x : !t
  %y = bide.pack %negated strides [1] : !t -> !t
  %z = bide.call "sort"(%x) {layouts = [!all, !all], node = 0} : (!t) -> !t
  return %y, %z : !t, !t
}

// CHECK-LABEL: @scatter_spares_a_live_input
// CHECK: %[[COPY:.*]] = bide.copy %arg1 :
// CHECK: bide.kernel [1, 4]({{.*}}, %[[COPY]]) attributes {ties = array<i64: 2>}
func.func @scatter_spares_a_live_input(%x: !small, %base: !t) -> !t {
  %y = bide.scatter %x into %base[d0] : !small into !t
  return %y : !t
}

// The scatter writes the argument itself, so that no other element of it is stored.
// CHECK-LABEL: @later_reader_gets_the_copy
// CHECK: %[[COPY:.*]] = bide.copy %arg1 :
// CHECK: bide.kernel [1, 4](%arg0, %arg1) attributes {ties = array<i64: 1>}
// CHECK: bide.call "sort"(%[[COPY]])
func.func @later_reader_gets_the_copy(%x: !small, %base: !t) -> (!t {bide.destination = 1}, !t) {
  %y = bide.scatter %x into %base[d0] : !small into !t
  %z = bide.call "sort"(%base) {layouts = [!all, !all], node = 0} : (!t) -> !t
  return %y, %z : !t, !t
}

// Another stream may still read it.
// CHECK-LABEL: @scatter_spares_a_dropped_input
// CHECK: %[[COPY:.*]] = bide.copy %arg1 :
// CHECK: bide.kernel [1, 4]({{.*}}, %[[COPY]]) attributes {ties = array<i64: 2>}
func.func @scatter_spares_a_dropped_input(%x: !small, %base: !t {bide.dropped}) -> !t {
  %y = bide.scatter %x into %base[d0] : !small into !t
  return %y : !t
}

// CHECK-LABEL: @call_updates_its_destination
// CHECK: bide.call "sort_"(%arg0)
func.func @call_updates_its_destination(%x: !t) -> (!t {bide.destination = 0}) {
  %y = bide.call "sort_"(%x) {layouts = [!all], mutated = array<i32: 0>, node = 0} : (!t) -> !t
  return %y : !t
}

// CHECK-LABEL: @swap
// CHECK-DAG: %[[A:.*]] = bide.copy %arg0 :
// CHECK-DAG: %[[B:.*]] = bide.copy %arg1 :
// CHECK: bide.copy %[[B]] {destination = 0 : i64}
// CHECK: bide.copy %[[A]] {destination = 1 : i64}
func.func @swap(%a: !t, %b: !t) -> (!t {bide.destination = 0}, !t {bide.destination = 1}) {
  return %b, %a : !t, !t
}

// CHECK-LABEL: @results_never_share_memory
// CHECK: %[[Y:.*]] = bide.call
// CHECK: %[[COPY:.*]] = bide.copy %[[Y]] :
// CHECK: return %[[Y]], %[[COPY]]
func.func @results_never_share_memory() -> (!t, !t) {
  %y = bide.call "ones"() {layouts = [!all], node = 0} : () -> !t
  return %y, %y : !t, !t
}
