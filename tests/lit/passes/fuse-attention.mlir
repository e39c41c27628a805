// RUN: bide-opt %s --bide-fuse-attention | FileCheck %s --check-prefixes=CHECK,COST
// RUN: bide-opt %s --bide-fuse-attention=always | FileCheck %s --check-prefixes=CHECK,ALWAYS

!heads = tensor<6291456xbf16>
!flat = tensor<50331648xbf16>
!scores = tensor<192x512x512xbf16>
!wide = tensor<192x512x512xf32>
!rows = tensor<192x512xf32>
!Heads = !bide.view<bf16 [192, 512, 64] strides [32768, 64, 1] offset 0>
!HeadsT = !bide.view<bf16 [192, 64, 512] strides [32768, 1, 64] offset 0>
!DenseT = !bide.view<bf16 [192, 64, 512] strides [32768, 512, 1] offset 0>
!Scores = !bide.view<bf16 [192, 512, 512] strides [262144, 512, 1] offset 0>
!ScoresT = !bide.view<bf16 [192, 512, 512] strides [262144, 1, 512] offset 0>

// CHECK-LABEL: @softmax
// CHECK-NOT: {{bide.call|50331648}}
// CHECK: bide.kernel [98304, 512](%arg0, %arg1)
// CHECK: bide.contract
// CHECK: %[[MAXIMUM:.*]] = bide.row_reduce max
// CHECK: arith.subf %{{.*}}, %[[MAXIMUM]]
// CHECK: bide.row_reduce sum
// CHECK-NOT: {{bide.call|50331648}}
// CHECK: bide.kernel [98304, 512]
// CHECK: bide.contract
// CHECK-COUNT-2: bide.load %{{.*}}[d0]
// CHECK: bide.project
// CHECK-NOT: {{bide.call|50331648|transposed}}
// CHECK: return
func.func @softmax(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %s = bide.call "bmm"(%q, %k) {layouts = [!Heads, !HeadsT, !Scores], node = 0, product} : (!heads, !heads) -> !flat
  %scores = bide.reindex %s[d0 * 262144 + d1 * 512 + d2] : !flat -> !scores
  %x = arith.extf %scores : !scores to !wide
  %maxima = bide.reduce max %x over [2] : !wide -> !rows
  %maximum = bide.reindex %maxima[d0, d1] : !rows -> !wide
  %shifted = arith.subf %x, %maximum : !wide
  %e = math.exp %shifted : !wide
  %sums = bide.reduce sum %e over [2] : !wide -> !rows
  %sum = bide.reindex %sums[d0, d1] : !rows -> !wide
  %share = arith.divf %e, %sum : !wide
  %weights = arith.truncf %share : !wide to !scores
  %p = bide.pack %weights strides [262144, 512, 1] : !scores -> !flat
  %o = bide.call "bmm"(%p, %v) {layouts = [!Scores, !Heads, !Heads], node = 1, product} : (!flat, !heads) -> !heads
  return %o : !heads
}

// The gradients of the values and of the keys share a sweep. The second is wanted transposed.
// CHECK-LABEL: @down_the_columns
// CHECK: %[[RESULTS:.*]]:2 = bide.kernel
// CHECK-COUNT-2: bide.project {{.*}} {transposed}
// CHECK-NOT: bide.call
// CHECK: bide.reindex %[[RESULTS]]#1
// CHECK: %[[COPY:.*]] = bide.pack
// CHECK: return %[[RESULTS]]#0, %[[COPY]]
func.func @down_the_columns(%q: !heads, %k: !heads, %g: !heads) -> (!heads, !heads) {
  %s = bide.call "bmm"(%q, %k) {layouts = [!Heads, !HeadsT, !Scores], node = 0, product} : (!heads, !heads) -> !flat
  %negated = arith.negf %s : !flat
  %p = bide.pack %negated strides [1] : !flat -> !flat
  %dv = bide.call "bmm"(%p, %g) {layouts = [!ScoresT, !Heads, !Heads], node = 1, product} : (!flat, !heads) -> !heads
  %dk = bide.call "bmm"(%q, %p) {layouts = [!HeadsT, !Scores, !DenseT], node = 2, product} : (!heads, !flat) -> !heads
  return %dv, %dk : !heads, !heads
}

// A gather in each sweep would cost more than the scores' memory does.
// CHECK-LABEL: @gathered_bias
// COST-COUNT-2: bide.call "bmm"
// ALWAYS: bide.project
func.func @gathered_bias(%q: !heads, %k: !heads, %table: !flat, %places: tensor<50331648xi64>) -> !heads {
  %s = bide.call "bmm"(%q, %k) {layouts = [!Heads, !HeadsT, !Scores], node = 0, product} : (!heads, !heads) -> !flat
  %first = bide.reindex %table[d1](%places : tensor<50331648xi64>) : !flat -> !flat
  %biased = arith.addf %s, %first : !flat
  %p = bide.pack %biased strides [1] : !flat -> !flat
  %o = bide.call "bmm"(%p, %k) {layouts = [!Scores, !Heads, !Heads], node = 1, product} : (!flat, !heads) -> !heads
  return %o : !heads
}

// CHECK-LABEL: @scores_are_a_result
// CHECK-COUNT-2: bide.call "bmm"
// CHECK-NOT: bide.kernel
func.func @scores_are_a_result(%q: !heads, %k: !heads) -> (!heads, !flat) {
  %s = bide.call "bmm"(%q, %k) {layouts = [!Heads, !HeadsT, !Scores], node = 0, product} : (!heads, !heads) -> !flat
  %negated = arith.negf %s : !flat
  %p = bide.pack %negated strides [1] : !flat -> !flat
  %o = bide.call "bmm"(%p, %k) {layouts = [!Scores, !Heads, !Heads], node = 1, product} : (!flat, !heads) -> !heads
  return %o, %s : !heads, !flat
}

// CHECK-LABEL: @scores_are_read_elsewhere
// CHECK-NOT: bide.kernel
// CHECK-COUNT-2: bide.call "bmm"
func.func @scores_are_read_elsewhere(%q: !heads, %k: !heads) -> !heads {
  %s = bide.call "bmm"(%q, %k) {layouts = [!Heads, !HeadsT, !Scores], node = 0, product} : (!heads, !heads) -> !flat
  %reversed = bide.reindex %s[50331647 - d0] : !flat -> !flat
  %p = bide.pack %reversed strides [1] : !flat -> !flat
  %o = bide.call "bmm"(%p, %k) {layouts = [!Scores, !Heads, !Heads], node = 1, product} : (!flat, !heads) -> !heads
  return %o : !heads
}
