// RUN: bide-opt %s --bide-materialize --bide-form-kernels --bide-fuse=gpu -o %t
// RUN: bide-opt %t --bide-fuse-matmuls | FileCheck %s --check-prefixes=CHECK,COST,WGMMA
// RUN: bide-opt %t --bide-lower-peak | FileCheck %s --check-prefix=TIED
// RUN: bide-opt %t --bide-lower-peak --bide-fuse-matmuls | FileCheck %s --check-prefixes=CHECK,COST,WGMMA
// RUN: bide-opt %t --bide-fuse-matmuls=always | FileCheck %s --check-prefixes=CHECK,ALWAYS,WGMMA
// RUN: bide-opt %t --bide-fuse-matmuls="always wgmma=false" | FileCheck %s --check-prefixes=CHECK,ALWAYS,MMA

!x = tensor<3145728xbf16>
!w = tensor<2359296xbf16>
!bias = tensor<3072xbf16>
!y = tensor<12582912xbf16>
!wide = tensor<12582912xf32>
!X = !bide.view<bf16 [4096, 768] strides [768, 1] offset 0>
!W = !bide.view<bf16 [768, 3072] strides [1, 768] offset 0>
!B = !bide.view<bf16 [3072] strides [1] offset 0>
!Y = !bide.view<bf16 [4096, 3072] strides [3072, 1] offset 0>

// CHECK-LABEL: @activation
// CHECK-NOT: bide.call
// CHECK: bide.kernel [4096, 3072](%arg0, %arg1, %arg2)
// WGMMA-SAME: tile = array<i64: 128, {{192|256}}>
// MMA-SAME: tile = array<i64: 128, 128>
// CHECK: bide.contract {{.*}} [1, 4096, 768] {{.*}} [1, 768, 3072] {{.*}} plus
// CHECK-NOT: {{bide.load|math.erf}}
// CHECK: math.exp2 {{.*}} fastmath<afn>
// CHECK-COUNT-1: bide.store
// CHECK-NOT: {{bide.store|bide.kernel}}
func.func @activation(%x: !x, %w: !w, %b: !bias) -> !y {
  %y = bide.call "addmm"(%b, %x, %w) {layouts = [!B, !X, !W, !Y], node = 0, product} : (!bias, !x, !w) -> !y
  %wide = arith.extf %y : !y to !wide
  %number = arith.constant 1.0 : f32
  %one = bide.splat %number : f32 -> !wide
  %erf = math.erf %wide : !wide
  %sum = arith.addf %erf, %one : !wide
  %narrow = arith.truncf %sum : !wide to !y
  %result = bide.pack %narrow strides [1] : !y -> !y
  return %result : !y
}

// The short form is not accurate beside a small result.
// CHECK-LABEL: @product_is_kept
// CHECK: %[[PRODUCT:.*]] = bide.contract
// CHECK-NEXT: bide.store %[[PRODUCT]], %{{.*}}[d0 * 3072 + d1]
// CHECK: math.erf
func.func @product_is_kept(%x: !x, %w: !w) -> (!y, !y) {
  %y = bide.call "mm"(%x, %w) {layouts = [!X, !W, !Y], node = 0, product} : (!x, !w) -> !y
  %wide = arith.extf %y : !y to !wide
  %erf = math.erf %wide : !wide
  %narrow = arith.truncf %erf : !wide to !y
  %result = bide.pack %narrow strides [1] : !y -> !y
  return %y, %result : !y, !y
}

// There are 32 bands of tiles where there were 8 chunks, so the last step takes four sums for each that it took.
// CHECK-LABEL: @column_sums
// CHECK: bide.kernel {{.*}}chunk = 128{{.*}} -> tensor<98304xf32>
// CHECK: bide.column_reduce
// CHECK: bide.kernel [3072, 8]
// CHECK-COUNT-4: bide.load
// CHECK: bide.row_reduce
func.func @column_sums(%x: !x, %w: !w) -> tensor<3072xf32> {
  %y = bide.call "mm"(%x, %w) {layouts = [!X, !W, !Y], node = 0, product} : (!x, !w) -> !y
  %wide = arith.extf %y : !y to !wide
  %matrix = bide.reindex %wide[d0 * 3072 + d1] : !wide -> tensor<4096x3072xf32>
  %parts = bide.partial_reduce sum %matrix chunk 512 : tensor<4096x3072xf32> -> tensor<24576xf32>
  %rows = bide.reindex %parts[d1 * 3072 + d0] : tensor<24576xf32> -> tensor<3072x8xf32>
  %sums = bide.reduce sum %rows over [1] : tensor<3072x8xf32> -> tensor<3072xf32>
  %result = bide.pack %sums strides [1] : tensor<3072xf32> -> tensor<3072xf32>
  return %result : tensor<3072xf32>
}

// Each chunk's sum is a result, so the chunks must stay as they are.
// CHECK-LABEL: @sums_of_segments
// COST: bide.call "mm"
// ALWAYS: bide.contract
// CHECK: bide.kernel {{.*}}chunk = 512
// CHECK-NOT: bide.contract
// CHECK: return
func.func @sums_of_segments(%x: !x, %w: !w) -> tensor<24576xf32> {
  %y = bide.call "mm"(%x, %w) {layouts = [!X, !W, !Y], node = 0, product} : (!x, !w) -> !y
  %wide = arith.extf %y : !y to !wide
  %matrix = bide.reindex %wide[d0 * 3072 + d1] : !wide -> tensor<4096x3072xf32>
  %parts = bide.partial_reduce sum %matrix chunk 512 : tensor<4096x3072xf32> -> tensor<24576xf32>
  return %parts : tensor<24576xf32>
}

// CHECK-LABEL: @read_elsewhere
// COST: bide.call "mm"
// ALWAYS: bide.contract
// CHECK: bide.kernel
// CHECK: bide.load
func.func @read_elsewhere(%x: !x, %w: !w) -> !y {
  %y = bide.call "mm"(%x, %w) {layouts = [!X, !W, !Y], node = 0, product} : (!x, !w) -> !y
  %transposed = bide.reindex %y[d1 * 3072 + d0] : !y -> tensor<3072x4096xbf16>
  %result = bide.pack %transposed strides [4096, 1] : tensor<3072x4096xbf16> -> !y
  return %result : !y
}

// One tile would keep one processor busy for long. The library splits the terms.
// CHECK-LABEL: @few_tiles
// COST: bide.call "mm"
// ALWAYS: bide.contract
func.func @few_tiles(%x: !x) -> tensor<16384xbf16> {
  %y = bide.call "mm"(%x) {layouts = [!bide.view<bf16 [128, 24576] strides [1, 128] offset 0>,
                                      !bide.view<bf16 [24576, 128] strides [128, 1] offset 0>,
                                      !bide.view<bf16 [128, 128] strides [128, 1] offset 0>],
                           node = 0, product, sources = array<i32: 0, 0>} : (!x) -> tensor<16384xbf16>
  %negated = arith.negf %y : tensor<16384xbf16>
  %result = bide.pack %negated strides [1] : tensor<16384xbf16> -> tensor<16384xbf16>
  return %result : tensor<16384xbf16>
}

// CHECK-LABEL: @not_a_product
// CHECK: bide.call "mm"
// CHECK-NOT: bide.contract
func.func @not_a_product(%x: !x, %w: !w) -> !y {
  %y = bide.call "mm"(%x, %w) {layouts = [!X, !W, !Y], node = 0} : (!x, !w) -> !y
  %negated = arith.negf %y : !y
  %result = bide.pack %negated strides [1] : !y -> !y
  return %result : !y
}

// At the peak, the activation would overwrite the product. Never to store that saves as much.
// TIED-LABEL: @between_two_products
// TIED: ties = array<i64: 0>
// CHECK-LABEL: @between_two_products
// CHECK: bide.kernel {{.*}}ties = array<i64: -1>
// CHECK-NEXT: ^bb0
// CHECK-NEXT: bide.contract
// CHECK-NEXT: arith.negf
func.func @between_two_products(%x: !x, %w: !w) -> !x {
  %y = bide.call "mm"(%x, %w) {layouts = [!X, !W, !Y], node = 0, product} : (!x, !w) -> !y
  %negated = arith.negf %y : !y
  %hidden = bide.pack %negated strides [1] : !y -> !y
  %result = bide.call "f"(%hidden) {layouts = [!Y, !X], node = 1} : (!y) -> !x
  return %result : !x
}
