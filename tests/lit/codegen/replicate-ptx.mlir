// The runtime's own kernels, which are built from CUDA source.
// REQUIRES: cuda, cuda-source
// RUN: FileCheck %s --implicit-check-not=.extern --implicit-check-not=.local < %replicate_ptx
// RUN: %ptxas -arch=sm_80 --warning-as-error %replicate_ptx -o /dev/null
// RUN: %ptxas -arch=sm_90 --warn-on-spills --warning-as-error %replicate_ptx -o /dev/null

// CHECK-LABEL: .entry bide_replicate_2(
// CHECK: st.global.{{v4.b32|v2.b64}}
// CHECK-LABEL: .entry bide_replicate_backward_BFloat16(
// CHECK: ld.global{{(.nc)?}}.{{v4.b32|v2.b64}}
// CHECK-NOT: {{atom|red}}.global.add.f32
