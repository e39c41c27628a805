// Neighbouring outputs of a depthwise convolution share their loads, within the registers that two blocks leave.
// REQUIRES: cuda
// RUN: irdump --stage ptx --target sm_80 %s > %t.ptx
// RUN: FileCheck %s --implicit-check-not=.local < %t.ptx
// RUN: %ptxas -arch=sm_80 --warn-on-spills --warning-as-error %t.ptx -o /dev/null

!image = !bide.buffer<bf16, 3211264>
!pixels = !bide.view<bf16 [64, 256, 14, 14] strides [50176, 1, 3584, 256] offset 0>
!windows = !bide.view<bf16 [256, 1, 3, 3] strides [9, 9, 3, 1] offset 0>

// Seven outputs take nine weights and three rows of nine inputs.
// CHECK: .minnctapersm 2
// CHECK-COUNT-36: ld.global.nc.{{v4.b16|v2.b32|b64}}
// CHECK-NOT: ld.global
// CHECK: ret;
func.func @forward(%input: !image, %filter: !bide.buffer<bf16, 2304>) -> !image {
  %x = bide.view %input : !image as !pixels
  %w = bide.view %filter : <bf16, 2304> as !windows
  %result = bide.alloc : !image
  %y = bide.view %result : !image as !pixels
  bide.run "convolution"(%x, %w) into(%y)
    {input = #bide.operand<0>, weight = #bide.operand<1>, stride = [1], padding = [1], dilation = [1], groups = 256}
    {node = 0} : (!pixels, !windows) -> !pixels
  return %result : !image
}
