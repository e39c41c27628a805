// The layout of each grouped convolution on a GPU.
// RUN: bide-opt %s --bide-functionalize --bide-decompose=cuda --bide-resolve-views --bide-simplify | FileCheck %s

!image = !bide.buffer<bf16, 9633792>
!pixels = !bide.view<bf16 [64, 48, 56, 56] strides [150528, 1, 2688, 48] offset 0>
!filter = !bide.buffer<bf16, 2592>
!sixes = !bide.view<bf16 [48, 6, 3, 3] strides [54, 1, 18, 6] offset 0>
!fours = !bide.view<bf16 [48, 4, 3, 3] strides [36, 1, 12, 4] offset 0>

// CHECK-LABEL: @odd_width_takes_channels_first
// CHECK: %[[X:.*]] = bide.pack %{{.*}} strides [150528, 3136, 56, 1]
// CHECK: bide.call "convolution"(%[[X]]
func.func @odd_width_takes_channels_first(%input: !image, %filter: !filter) -> !image {
  %x = bide.view %input : !image as !pixels
  %w = bide.view %filter : !filter as !sixes
  %memory = bide.alloc : !image
  %y = bide.view %memory : !image as !pixels
  bide.run "convolution"(%x, %w) into(%y) {input = #bide.operand<0>, weight = #bide.operand<1>, groups = 8} {node = 0}
    : (!pixels, !sixes) -> !pixels
  return %memory : !image
}

// CHECK-LABEL: @power_of_two_keeps_channels_last
// CHECK: bide.call "convolution"(%arg0, %arg1)
func.func @power_of_two_keeps_channels_last(%input: !image, %filter: !filter) -> !image {
  %x = bide.view %input : !image as !pixels
  %w = bide.view %filter : !filter as !fours
  %memory = bide.alloc : !image
  %y = bide.view %memory : !image as !pixels
  bide.run "convolution"(%x, %w) into(%y) {input = #bide.operand<0>, weight = #bide.operand<1>, groups = 12} {node = 0}
    : (!pixels, !fours) -> !pixels
  return %memory : !image
}

// CHECK-LABEL: @gradient_of_a_narrow_weight_takes_channels_first
// CHECK: %[[X:.*]] = bide.pack %{{.*}} strides [150528, 3136, 56, 1]
// CHECK: bide.call "convolution_backward"(%[[X]]
func.func @gradient_of_a_narrow_weight_takes_channels_first(%input: !image, %filter: !filter) -> !bide.buffer<bf16, 1728> {
  %x = bide.view %input : !image as !pixels
  %w = bide.view %filter : !filter as !fours
  %memory = bide.alloc : !bide.buffer<bf16, 1728>
  %y = bide.view %memory : !bide.buffer<bf16, 1728> as !fours
  bide.run "convolution_backward"(%x, %x, %w) into(%y) {grad_output = #bide.operand<0>, input = #bide.operand<1>,
    weight = #bide.operand<2>, groups = 12, output_mask = [false, true, false]} {node = 0}
    : (!pixels, !pixels, !fours) -> !fours
  return %memory : !bide.buffer<bf16, 1728>
}
