// Matmuls and attention reach the tensor cores on each architecture, in registers alone and with no needless waits.
// REQUIRES: cuda
// RUN: irdump --stage ptx --target sm_90 %s > %t.ptx
// RUN: FileCheck %s --check-prefixes=CHECK,WGMMA --implicit-check-not=cvt.rn.bf16.f32 < %t.ptx
// RUN: %ptxas -arch=sm_90a --warn-on-spills --warning-as-error -v %t.ptx -o /dev/null 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ASSEMBLED --implicit-check-not="Performance Loss"
// DEFINE: %{arch} = sm_80
// DEFINE: %{older} = irdump --stage ptx --target %{arch} %s > %t.ptx \
// DEFINE:   && FileCheck %s --check-prefixes=CHECK,MMA --implicit-check-not=wgmma < %t.ptx \
// DEFINE:   && %ptxas -arch=%{arch} --warn-on-spills --warning-as-error %t.ptx -o /dev/null
// RUN: %{older}
// REDEFINE: %{arch} = sm_100
// RUN: %{older}
// REDEFINE: %{arch} = sm_120
// RUN: %{older}

// ASSEMBLED: Used 128 registers
// WGMMA: .target sm_90a

!x = !bide.view<bf16 [65536, 64] strides [64, 1] offset 0>
!w = !bide.view<bf16 [64, 256] strides [256, 1] offset 0>
!y = !bide.view<bf16 [65536, 256] strides [256, 1] offset 0>
!result = !bide.buffer<bf16, 16777216>

// CHECK-LABEL: .entry bide_matmul_mm_gelu_
// WGMMA: .param .align 64 .b8 {{.*}}[256]
// WGMMA-DAG: setmaxnreg.inc.sync.aligned.u32 160
// WGMMA-DAG: wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {{.*}} 1, 1, 0, 1;
// WGMMA-DAG: cp.async.bulk.tensor.3d
// WGMMA-DAG: mbarrier.try_wait.parity
// MMA-DAG: cp.async.cg.shared.global
// MMA-DAG: ldmatrix.sync.aligned.m8n8.x4.trans
// MMA-DAG: mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
// CHECK-DAG: ex2.approx.ftz.f32
// CHECK-DAG: st.global.v4.b32
func.func @epilogue(%input: !bide.buffer<bf16, 4194304>, %weights: !bide.buffer<bf16, 16384>) -> !result {
  %x = bide.view %input : <bf16, 4194304> as !x
  %w = bide.view %weights : <bf16, 16384> as !w
  %product = bide.alloc : !result
  %y = bide.view %product : !result as !y
  bide.run "mm"(%x, %w) into(%y) {self = #bide.operand<0>, mat2 = #bide.operand<1>} {node = 0} : (!x, !w) -> !y
  %result = bide.alloc : !result
  %z = bide.view %result : !result as !y
  bide.run "gelu"(%y) into(%z) {self = #bide.operand<0>, approximate = "none"} {node = 1} : (!y) -> !y
  return %result : !result
}

!heads = !bide.buffer<bf16, 6291456>
!rows = !bide.view<bf16 [192, 512, 64] strides [32768, 64, 1] offset 0>
!columns = !bide.view<bf16 [192, 64, 512] strides [32768, 1, 64] offset 0>
!square = !bide.buffer<bf16, 50331648>
!scores = !bide.view<bf16 [192, 512, 512] strides [262144, 512, 1] offset 0>
!transposed = !bide.view<bf16 [192, 512, 512] strides [262144, 1, 512] offset 0>

// CHECK-LABEL: .entry bide_attention_bmm_softmax_
// CHECK: mma.sync.aligned.m16n8k16
// CHECK: shfl.sync.bfly
// CHECK-LABEL: .entry bide_attention_bmm_softmax_
// CHECK: mma.sync.aligned.m16n8k16
// CHECK: movmatrix
// CHECK: mma.sync.aligned.m16n8k16
func.func @attention(%queries: !heads, %keys: !heads) -> !heads {
  %q = bide.view %queries : !heads as !rows
  %k = bide.view %keys : !heads as !columns
  %product = bide.alloc : !square
  %s = bide.view %product : !square as !scores
  bide.run "bmm"(%q, %k) into(%s) {self = #bide.operand<0>, mat2 = #bide.operand<1>} {node = 0} : (!rows, !columns) -> !scores
  %weights = bide.alloc : !square
  %p = bide.view %weights : !square as !scores
  bide.run "_softmax"(%s) into(%p) {self = #bide.operand<0>, dim = -1, half_to_float = false} {node = 1} : (!scores) -> !scores
  %pt = bide.view %weights : !square as !transposed
  %result = bide.alloc : !heads
  %o = bide.view %result : !heads as !rows
  bide.run "bmm"(%pt, %q) into(%o) {self = #bide.operand<0>, mat2 = #bide.operand<1>} {node = 2} : (!transposed, !rows) -> !rows
  return %result : !heads
}
