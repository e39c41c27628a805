// RUN: bide-opt %s --bide-form-kernels --bide-fuse | FileCheck %s --implicit-check-not=bide.kernel
// RUN: bide-opt %s --bide-form-kernels --bide-fuse="gpu explain" --mlir-disable-threading -o /dev/null 2>&1 | FileCheck %s --check-prefix=WHY

!t = tensor<4096xf32>
!rows = tensor<64xf32>
!matrix = tensor<64x64xf32>
!all = !bide.view<f32 [4096] strides [1] offset 0>

// CHECK-LABEL: @value_passed_on_is_not_stored
// CHECK: bide.kernel {{.*}} -> tensor<4096xf32>
// CHECK: %[[E:.*]] = math.exp
// CHECK-NEXT: arith.negf %[[E]]
func.func @value_passed_on_is_not_stored(%x: !t) -> !t {
  %e = math.exp %x : !t
  %stored = bide.pack %e strides [1] : !t -> !t
  %negated = arith.negf %stored : !t
  %y = bide.pack %negated strides [1] : !t -> !t
  return %y : !t
}

// CHECK-LABEL: @row_and_column_sums_share_a_load
// CHECK: bide.kernel [64, 64]
// CHECK: %[[X:.*]] = bide.load
// CHECK: bide.row_reduce sum %[[X]]
// CHECK: bide.column_reduce sum %[[X]]
func.func @row_and_column_sums_share_a_load(%flat: !t) -> (!rows, !rows) {
  %x = bide.reindex %flat[d0 * 64 + d1] : !t -> !matrix
  %sum = bide.reduce sum %x over [1] : !matrix -> !rows
  %y = bide.pack %sum strides [1] : !rows -> !rows
  %z = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  return %y, %z : !rows, !rows
}

// CHECK-LABEL: @row_result_is_used_along_its_row
// CHECK: bide.kernel [64, 64]
// CHECK: %[[MAX:.*]] = bide.row_reduce max %[[X:.*]] :
// CHECK: arith.subf %[[X]], %[[MAX]]
func.func @row_result_is_used_along_its_row(%flat: !t) -> !t {
  %x = bide.reindex %flat[d0 * 64 + d1] : !t -> !matrix
  %max = bide.reduce max %x over [1] : !matrix -> !rows
  %stored = bide.pack %max strides [1] : !rows -> !rows
  %wide = bide.reindex %stored[d0] : !rows -> !matrix
  %shifted = arith.subf %x, %wide : !matrix
  %y = bide.pack %shifted strides [64, 1] : !matrix -> !t
  return %y : !t
}

// CHECK-LABEL: @broadcast_gets_rows_without_divisions
// CHECK: bide.kernel [64, 64]
// CHECK: bide.load %{{.*}}[d1]
func.func @broadcast_gets_rows_without_divisions(%x: !rows) -> !t {
  %wide = bide.reindex %x[d1] : !rows -> !matrix
  %y = bide.pack %wide strides [64, 1] : !matrix -> !t
  return %y : !t
}

// CHECK-LABEL: @reversed_read
// CHECK-COUNT-2: bide.kernel
// WHY: remark: not fused: a value is read elsewhere than where it is computed
func.func @reversed_read(%x: !t) -> !t {
  %e = math.exp %x : !t
  %stored = bide.pack %e strides [1] : !t -> !t
  %reversed = bide.reindex %stored[4095 - d0] : !t -> !t
  %y = bide.pack %reversed strides [1] : !t -> !t
  return %y : !t
}

// CHECK-LABEL: @call_between
// CHECK: bide.kernel
// CHECK: bide.call
// CHECK: bide.kernel
// WHY: remark: not fused: another step must run between them
func.func @call_between(%x: !t) -> !t {
  %e = math.exp %x : !t
  %stored = bide.pack %e strides [1] : !t -> !t
  %sorted = bide.call "sort"(%stored) {layouts = [!all, !all], node = 0} : (!t) -> !t
  %sum = arith.addf %stored, %sorted : !t
  %y = bide.pack %sum strides [1] : !t -> !t
  return %y : !t
}

// CHECK-LABEL: @different_rows
// CHECK-COUNT-2: bide.kernel
// WHY: remark: not fused: they reduce over different rows
func.func @different_rows(%flat: !t) -> (!rows, !rows) {
  %x = bide.reindex %flat[d0 * 64 + d1] : !t -> !matrix
  %sum = bide.reduce sum %x over [1] : !matrix -> !rows
  %y = bide.pack %sum strides [1] : !rows -> !rows
  %tall = bide.reindex %flat[d0 * 32 + d1] : !t -> tensor<128x32xf32>
  %z = bide.partial_reduce sum %tall chunk 64 : tensor<128x32xf32> -> !rows
  return %y, %z : !rows, !rows
}

// CHECK-LABEL: @column_sums_finish_first
// CHECK-COUNT-2: bide.kernel
// WHY: remark: not fused: a column reduction must finish first
func.func @column_sums_finish_first(%flat: !t) -> !t {
  %x = bide.reindex %flat[d0 * 64 + d1] : !t -> !matrix
  %sums = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %wide = bide.reindex %sums[d0] : !rows -> !matrix
  %y = bide.pack %wide strides [64, 1] : !matrix -> !t
  return %y : !t
}

// CHECK-LABEL: @different_chunks
// CHECK-COUNT-2: bide.kernel
// WHY: remark: not fused: they differ in chunk size
func.func @different_chunks(%flat: !t) -> (!rows, tensor<128xf32>) {
  %x = bide.reindex %flat[d0 * 64 + d1] : !t -> !matrix
  %y = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %z = bide.partial_reduce max %x chunk 32 : !matrix -> tensor<128xf32>
  return %y, %z : !rows, tensor<128xf32>
}

// CHECK-LABEL: @different_sizes
// CHECK-COUNT-2: bide.kernel
// WHY: remark: not fused: they differ in size
func.func @different_sizes(%x: !t) -> (!t, tensor<2048xf32>) {
  %negated = arith.negf %x : !t
  %y = bide.pack %negated strides [1] : !t -> !t
  %odd = bide.reindex %x[d0 * 2 + 1] : !t -> tensor<2048xf32>
  %z = bide.pack %odd strides [1] : tensor<2048xf32> -> tensor<2048xf32>
  return %y, %z : !t, tensor<2048xf32>
}

// Only a GPU keeps these apart.
// CHECK-LABEL: @many_column_sums
// CHECK: bide.kernel [64, 32768]
// WHY: remark: not fused: the column sums of a row would not fit in registers
func.func @many_column_sums(%flat: tensor<2097152xf32>) -> (!rows, tensor<32768xf32>) {
  %x = bide.reindex %flat[d0 * 32768 + d1] : tensor<2097152xf32> -> tensor<64x32768xf32>
  %sum = bide.reduce sum %x over [1] : tensor<64x32768xf32> -> !rows
  %y = bide.pack %sum strides [1] : !rows -> !rows
  %z = bide.partial_reduce sum %x chunk 64 : tensor<64x32768xf32> -> tensor<32768xf32>
  return %y, %z : !rows, tensor<32768xf32>
}

// CHECK-LABEL: @count_beside_a_loss
// CHECK-COUNT-3: bide.kernel
// WHY: remark: not fused: a small reduction would have to wait for a large one
func.func @count_beside_a_loss(%logits: tensor<262144xf32>, %weights: !rows) -> (tensor<1xf32>, tensor<1xf32>) {
  %w = bide.reindex %weights[d1] : !rows -> tensor<1x64xf32>
  %total = bide.reduce sum %w over [1] : tensor<1x64xf32> -> tensor<1xf32>
  %count = bide.pack %total strides [1] : tensor<1xf32> -> tensor<1xf32>
  %x = bide.reindex %logits[d0 * 4096 + d1] : tensor<262144xf32> -> tensor<64x4096xf32>
  %top = bide.reduce max %x over [1] : tensor<64x4096xf32> -> !rows
  %tops = bide.pack %top strides [1] : !rows -> !rows
  %each = bide.reindex %tops[d1] : !rows -> tensor<1x64xf32>
  %weighted = arith.mulf %each, %w : tensor<1x64xf32>
  %sum = bide.reduce sum %weighted over [1] : tensor<1x64xf32> -> tensor<1xf32>
  %loss = bide.pack %sum strides [1] : tensor<1xf32> -> tensor<1xf32>
  return %count, %loss : tensor<1xf32>, tensor<1xf32>
}

// CHECK-LABEL: @eleven_reductions
// CHECK: bide.kernel
// CHECK-COUNT-10: bide.column_reduce
// CHECK: bide.kernel
// WHY: remark: not fused: the kernel would be too large
func.func @eleven_reductions(%flat: !t) -> (!rows, !rows, !rows, !rows, !rows, !rows, !rows, !rows, !rows, !rows, !rows) {
  %x = bide.reindex %flat[d0 * 64 + d1] : !t -> !matrix
  %0 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %1 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %2 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %3 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %4 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %5 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %6 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %7 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %8 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %9 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  %10 = bide.partial_reduce sum %x chunk 64 : !matrix -> !rows
  return %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10
    : !rows, !rows, !rows, !rows, !rows, !rows, !rows, !rows, !rows, !rows, !rows
}

!long = tensor<2097152xf32>
!tall = tensor<32768x64xf32>

// Only a GPU keeps these apart.
// CHECK-LABEL: @weights_before_a_sum
// CHECK: bide.kernel
// WHY: remark: not fused: a window's weights are shared only in a loop
func.func @weights_before_a_sum(%flat: tensor<2097344xf32>, %weights: tensor<256xf32>) -> !rows {
  %x0 = bide.reindex %flat[d0 * 64 + d1] : tensor<2097344xf32> -> !tall
  %w0 = bide.reindex %weights[d1] : tensor<256xf32> -> !tall
  %s0 = arith.mulf %x0, %w0 : !tall
  %x1 = bide.reindex %flat[d0 * 64 + d1 + 64] : tensor<2097344xf32> -> !tall
  %w1 = bide.reindex %weights[d1 + 64] : tensor<256xf32> -> !tall
  %s1 = math.fma %x1, %w1, %s0 : !tall
  %x2 = bide.reindex %flat[d0 * 64 + d1 + 128] : tensor<2097344xf32> -> !tall
  %w2 = bide.reindex %weights[d1 + 128] : tensor<256xf32> -> !tall
  %s2 = math.fma %x2, %w2, %s1 : !tall
  %x3 = bide.reindex %flat[d0 * 64 + d1 + 192] : tensor<2097344xf32> -> !tall
  %w3 = bide.reindex %weights[d1 + 192] : tensor<256xf32> -> !tall
  %s3 = math.fma %x3, %w3, %s2 : !tall
  %stored = bide.pack %s3 strides [64, 1] : !tall -> !long
  %y = bide.reindex %stored[d0 * 64 + d1] : !long -> !tall
  %sums = bide.partial_reduce sum %y chunk 32768 : !tall -> !rows
  return %sums : !rows
}

// And these.
// CHECK-LABEL: @many_loads_before_one_sum
// CHECK: bide.kernel
// WHY: remark: not fused: few blocks would do much work
func.func @many_loads_before_one_sum(%a: !long, %b: !long, %c: !long) -> tensor<1xf32> {
  %whole = math.fma %a, %b, %c : !long
  %stored = bide.pack %whole strides [1] : !long -> !long
  %row = bide.reindex %stored[d1] : !long -> tensor<1x2097152xf32>
  %sum = bide.reduce sum %row over [1] : tensor<1x2097152xf32> -> tensor<1xf32>
  %y = bide.pack %sum strides [1] : tensor<1xf32> -> tensor<1xf32>
  return %y : tensor<1xf32>
}
