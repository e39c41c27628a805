// Every op prints a form that parses back to the same, also by way of the generic form.
// RUN: bide-opt %s --mlir-print-debuginfo --mlir-print-local-scope -o %t
// RUN: FileCheck %s < %t
// RUN: bide-opt %t --mlir-print-debuginfo --mlir-print-local-scope | diff %t -
// RUN: bide-opt %t --mlir-print-debuginfo --mlir-print-op-generic \
// RUN:   | bide-opt --mlir-print-debuginfo --mlir-print-local-scope | diff %t -

!buffer = !bide.buffer<i8, s0 * 4>
!view = !bide.view<ui8 [s0, 4] strides [4, 1] offset 0>
!flat = tensor<?xi8, #bide.exprs<[s0 * 4]>>
!value = tensor<?x4xi8, #bide.exprs<[s0]>>
!t = tensor<8xf32>
!indices = tensor<8xi64>

// CHECK-LABEL: @trace
func.func @trace(%x: !buffer {bide.dropped}, %number: f64) -> !buffer {
  // CHECK: bide.alloc : !bide.buffer<i8, s0 * 4>
  %y = bide.alloc : !buffer
  // CHECK: bide.view %arg0 : <i8, s0 * 4> as <ui8 [s0, 4] strides [4, 1] offset 0>
  %in = bide.view %x : !buffer as !view
  %out = bide.view %y : !buffer as !view
  // CHECK: bide.run "op"({{.*}}) into({{.*}}) {dim = [0, 1], other = #bide.operand<1, f32>, {{.*}} loc("model.py":12:0)
  bide.run "op"(%in, %number) into(%out) {self = #bide.operand<0>, other = #bide.operand<1, f32>, dim = [0, 1], weight}
      {mutated = array<i32: 0>, node = 3, opaque} : (!view, f64) -> (!view) loc("model.py":12:0)
  return %y : !buffer
}

// CHECK-LABEL: @functional
func.func @functional(%x: !flat) {
  %blank = bide.undef : !flat
  // CHECK: bide.extract %arg0 at {{.*}} -> tensor<?x4xi8, #bide.exprs<[s0]>>
  %in = bide.extract %x at !view : !flat -> !value
  %out = bide.aten "neg"(%in) {self = #bide.operand<0>} {node = 0} : (!value) -> !value
  %y = bide.insert %out into %blank at !view : !value into !flat
  %z = bide.call "op"(%y) {layouts = [!view, !view, !view], node = 1, sources = array<i32: 0, 0>} : (!flat) -> !flat
  %copy = bide.copy %z {destination = 0} : !flat
  return
}

// CHECK-LABEL: @primitives
func.func @primitives(%x: !t, %number: f32, %word: i64) {
  %splat = bide.splat %number : f32 -> !t
  // Expressions take their canonical form.
  // CHECK: bide.index [d0 * s0 + (d0 floordiv 2) * 3 - s0 - 1]
  %index = bide.index [(d0 - 1) * s0 + 3 * ((2 * d0) floordiv 4) + -1] : !indices
  %at = bide.check_index %index below [8] code %word : !indices
  %bits = bide.philox %word, %word [d0 floordiv 4, 0, d0 mod 4] : tensor<8xi32>
  %gathered = bide.reindex %x[d1](%at : !indices) : !t -> !t
  %both = bide.overlay %gathered[d0 - 2] over %splat : !t over !t
  %scattered = bide.scatter %both into %x[d1](%at : !indices) {accumulate} : !t into !t
  %matrix = bide.reindex %x[d0 * 4 + d1] : !t -> tensor<2x4xf32>
  // CHECK: bide.reduce min %{{.*}} over [0, 1]
  %least = bide.reduce min %matrix over [0, 1] : tensor<2x4xf32> -> tensor<f32>
  %partial = bide.partial_reduce product %matrix chunk 2 : tensor<2x4xf32> -> tensor<4xf32>
  %packed = bide.pack %matrix strides [1, 2] : tensor<2x4xf32> -> !t
  return
}

// CHECK-LABEL: @fused
func.func @fused(%x: !t, %code: i64) {
  // CHECK: bide.kernel [2, 4](%arg0, %arg1)
  %y:2 = bide.kernel [2, 4](%x, %code) attributes {ties = array<i64: 0, -1>, chunk = 2}
      : (!t, i64) -> (!t, tensor<4xf32>) {
  ^bb0(%in: !bide.buffer<f32, 8>, %flag: i64, %out: !bide.buffer<f32, 8>, %sums: !bide.buffer<f32, 4>):
    %inside = bide.in_range [d1 - 1, 3]
    %index = bide.index [d0 + d1] : i64
    %at = bide.check_index %index below [8] code %flag if %inside : i64
    // CHECK: bide.load %{{.*}}[d2](%{{.*}}) if %
    %value = bide.load %in[d2](%at) if %inside : <f32, 8> -> f32
    %sum = bide.row_reduce sum %value : f32
    bide.store %sum, %out[d0] {per_row} : f32, <f32, 8>
    bide.column_reduce max %value, %sums : f32, <f32, 4>
  }
  return
}
