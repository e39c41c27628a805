// Library calls on operands that are laid out anew.
// RUN: bide-opt %s --bide-functionalize --bide-decompose=cuda --bide-resolve-views --bide-simplify \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: bide-opt %s --bide-functionalize --bide-decompose=simulated --bide-resolve-views --bide-simplify \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: bide-opt %s --bide-functionalize --bide-decompose --bide-resolve-views --bide-simplify \
// RUN:   | FileCheck %s --check-prefixes=CHECK,CPU

!planes = !bide.view<bf16 [8, 16, 64, 64] strides [65536, 4096, 64, 1] offset 0>
!image = !bide.buffer<bf16, 524288>
!weights = !bide.view<bf16 [16, 16, 3, 3] strides [144, 9, 3, 1] offset 0>
!filter = !bide.buffer<bf16, 2304>

// Only the two ends are transposed.
// CHECK-LABEL: @chain
// CHECK: %[[X:.*]] = bide.pack %{{.*}} strides [65536, 1, 1024, 16]
// CHECK: %[[W:.*]] = bide.pack %{{.*}} strides [144, 1, 48, 16]
// CHECK: %[[A:.*]] = bide.call "convolution"(%[[X]], %[[W]])
// CHECK: %[[B:.*]] = bide.call "convolution"(%[[A]], %[[W]])
// CHECK: %[[C:.*]] = bide.call "convolution"(%[[B]], %[[W]])
// CHECK: %[[D:.*]] = bide.call "convolution"(%[[C]], %[[W]])
// CHECK: bide.call "convolution"(%[[D]], %[[W]])
// CHECK: bide.pack %{{.*}} strides [65536, 4096, 64, 1]
func.func @chain(%input: !image, %filter: !filter) -> !image {
  %x = bide.view %input : !image as !planes
  %w = bide.view %filter : !filter as !weights
  %a_memory = bide.alloc : !image
  %a = bide.view %a_memory : !image as !planes
  bide.run "convolution"(%x, %w) into(%a) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 0}
    : (!planes, !weights) -> !planes
  %b_memory = bide.alloc : !image
  %b = bide.view %b_memory : !image as !planes
  bide.run "convolution"(%a, %w) into(%b) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 1}
    : (!planes, !weights) -> !planes
  %c_memory = bide.alloc : !image
  %c = bide.view %c_memory : !image as !planes
  bide.run "convolution"(%b, %w) into(%c) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 2}
    : (!planes, !weights) -> !planes
  %d_memory = bide.alloc : !image
  %d = bide.view %d_memory : !image as !planes
  bide.run "convolution"(%c, %w) into(%d) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 3}
    : (!planes, !weights) -> !planes
  %e_memory = bide.alloc : !image
  %e = bide.view %e_memory : !image as !planes
  bide.run "convolution"(%d, %w) into(%e) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 4}
    : (!planes, !weights) -> !planes
  return %e_memory : !image
}

!batch = !bide.view<bf16 [s0_8, 16, 64, 64] strides [65536, 4096, 64, 1] offset 0>
!images = !bide.buffer<bf16, s0_8 * 65536>

// CHECK-LABEL: @changing_batch
// CPU: bide.pack %{{.*}} strides [65536, 1, 1024, 16]
// GPU-NEXT: bide.call "convolution"(%arg0, %arg1)
func.func @changing_batch(%input: !images, %filter: !filter) -> !images {
  %x = bide.view %input : !images as !batch
  %w = bide.view %filter : !filter as !weights
  %a_memory = bide.alloc : !images
  %a = bide.view %a_memory : !images as !batch
  bide.run "convolution"(%x, %w) into(%a) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 0}
    : (!batch, !weights) -> !batch
  %b_memory = bide.alloc : !images
  %b = bide.view %b_memory : !images as !batch
  bide.run "convolution"(%a, %w) into(%b) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 1}
    : (!batch, !weights) -> !batch
  %c_memory = bide.alloc : !images
  %c = bide.view %c_memory : !images as !batch
  bide.run "convolution"(%b, %w) into(%c) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 2}
    : (!batch, !weights) -> !batch
  %d_memory = bide.alloc : !images
  %d = bide.view %d_memory : !images as !batch
  bide.run "convolution"(%c, %w) into(%d) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 3}
    : (!batch, !weights) -> !batch
  %e_memory = bide.alloc : !images
  %e = bide.view %e_memory : !images as !batch
  bide.run "convolution"(%d, %w) into(%e) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 4}
    : (!batch, !weights) -> !batch
  return %e_memory : !images
}

// CHECK-LABEL: @lone
// CHECK-NEXT: bide.call "convolution"(%arg0, %arg1)
// CHECK-NEXT: return
func.func @lone(%input: !image, %filter: !filter) -> !image {
  %x = bide.view %input : !image as !planes
  %w = bide.view %filter : !filter as !weights
  %a_memory = bide.alloc : !image
  %a = bide.view %a_memory : !image as !planes
  bide.run "convolution"(%x, %w) into(%a) {input = #bide.operand<0>, weight = #bide.operand<1>} {node = 0}
    : (!planes, !weights) -> !planes
  return %a_memory : !image
}

!bias = !bide.view<bf16 [301] strides [1] offset 0>
!square = !bide.view<bf16 [256, 256] strides [256, 1] offset 0>
!odd = !bide.view<bf16 [256, 301] strides [301, 1] offset 0>
!memory = !bide.buffer<bf16, 77056>

// CHECK-LABEL: @unaligned_product
// CPU-NEXT: bide.call "addmm"(%arg0)
// GPU: bide.call "addmm"({{.*}}) {{.*}} : (tensor<304xbf16>, tensor<65536xbf16>, tensor<77824xbf16>) -> tensor<77824xbf16>
func.func @unaligned_product(%input: !memory) -> !memory {
  %bias = bide.view %input : !memory as !bias
  %a = bide.view %input : !memory as !square
  %b = bide.view %input : !memory as !odd
  %result = bide.alloc : !memory
  %y = bide.view %result : !memory as !odd
  bide.run "addmm"(%bias, %a, %b) into(%y) {self = #bide.operand<0>, mat1 = #bide.operand<1>, mat2 = #bide.operand<2>}
    {node = 0} : (!bias, !square, !odd) -> !odd
  return %result : !memory
}

!pixels = !bide.view<bf16 [8, 16, 64, 64] strides [65536, 1, 1024, 16] offset 0>
!windows = !bide.view<bf16 [16, 1, 1, 3] strides [3, 3, 3, 1] offset 0>

// CHECK-LABEL: @depthwise
// CPU-NEXT: bide.call "convolution"(%arg0, %arg1)
// GPU: bide.pack %{{.*}} strides [1, 1, 48, 16]
// GPU-COUNT-3: math.fma
// GPU-NOT: bide.call
// CHECK: return
func.func @depthwise(%input: !image, %filter: !filter) -> !image {
  %x = bide.view %input : !image as !pixels
  %w = bide.view %filter : !filter as !windows
  %result = bide.alloc : !image
  %y = bide.view %result : !image as !pixels
  bide.run "convolution"(%x, %w) into(%y)
    {input = #bide.operand<0>, weight = #bide.operand<1>, stride = [1], padding = [0, 1], dilation = [1], groups = 16}
    {node = 0} : (!pixels, !windows) -> !pixels
  return %result : !image
}
