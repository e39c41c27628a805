// From traces to PTX that ptxas accepts and that needs no local memory.
// REQUIRES: cuda
// RUN: irdump --stage ptx --target sm_80 %s > %t.ptx
// RUN: FileCheck %s --implicit-check-not=.extern --implicit-check-not=.local --implicit-check-not=griddep < %t.ptx
// RUN: %ptxas -arch=sm_80 --warn-on-spills --warning-as-error %t.ptx -o /dev/null
// RUN: irdump --stage ptx --target sm_90 %s > %t.ptx
// RUN: FileCheck %s --check-prefix=EARLY --implicit-check-not=.extern --implicit-check-not=.local --implicit-check-not=.nc. < %t.ptx
// RUN: %ptxas -arch=sm_90 --warn-on-spills --warning-as-error %t.ptx -o /dev/null

// CHECK: .target sm_80

// From sm_90 on, a kernel starts early, and touches no memory until the one before it has ended.
// EARLY: .target sm_90
// EARLY-LABEL: .entry bide_loop_
// EARLY-NOT: .global.
// EARLY: griddepcontrol.wait
// EARLY-LABEL: .entry bide_rows_
// EARLY-NOT: .global.
// EARLY: griddepcontrol.wait
// EARLY-LABEL: .entry bide_rows_
// EARLY-NOT: .global.
// EARLY: griddepcontrol.wait
// EARLY-LABEL: .entry bide_columns_
// EARLY-NOT: .global.
// EARLY: griddepcontrol.wait

!buffer = !bide.buffer<bf16, 4194304>
!matrix = !bide.view<bf16 [4096, 1024] strides [1024, 1] offset 0>
!odd = !bide.view<bf16 [512, 4099] strides [4099, 1] offset 0>
!row = !bide.view<bf16 [1024] strides [1] offset 0>
!column = !bide.view<bf16 [512] strides [1] offset 0>
#first = #bide.operand<0>
#second = #bide.operand<1>

// CHECK-LABEL: .entry bide_loop_
// CHECK-NOT: ld.global{{(.nc)?}}.b16
// CHECK: ld.global{{(.nc)?}}.{{v4.b32|v2.b64}}
// CHECK-NOT: {{(ld|st)}}.global{{(.nc)?}}.b16
// CHECK: st.global.{{v4.b32|v2.b64}}
func.func @bias_gelu(%x: !buffer, %bias: !bide.buffer<bf16, 1024>) -> !buffer {
  %v = bide.view %x : !buffer as !matrix
  %b = bide.view %bias : <bf16, 1024> as !row
  bide.run "add_.Tensor"(%v, %b) into() {self = #first, other = #second}
      {mutated = array<i32: 0>, node = 0} : (!matrix, !row) -> ()
  bide.run "gelu_"(%v) into() {self = #first} {mutated = array<i32: 0>, node = 1} : (!matrix) -> ()
  return %x : !buffer
}

// CHECK-LABEL: .entry bide_rows_
// CHECK: ld.global.nc.{{v4.b32|v2.b64}}
// CHECK: shfl.sync.bfly
// CHECK: st.global.{{v4.b32|v2.b64}}
func.func @softmax(%x: !buffer) -> !buffer {
  %y = bide.alloc : !buffer
  %in = bide.view %x : !buffer as !matrix
  %out = bide.view %y : !buffer as !matrix
  bide.run "_softmax"(%in) into(%out) {self = #first, dim = 1} {node = 0} : (!matrix) -> (!matrix)
  return %y : !buffer
}

// Rows of an odd length start anywhere, and are still read 16 bytes at a time.
// CHECK-LABEL: .entry bide_rows_
// CHECK: ld.global.nc.{{v4.b32|v2.b64}}
func.func @odd_rows(%x: !buffer) -> !bide.buffer<bf16, 512> {
  %y = bide.alloc : !bide.buffer<bf16, 512>
  %in = bide.view %x : !buffer as !odd
  %out = bide.view %y : <bf16, 512> as !column
  bide.run "amax"(%in) into(%out) {self = #first, dim = [1]} {node = 0} : (!odd) -> (!column)
  return %y : !bide.buffer<bf16, 512>
}

// CHECK-LABEL: .entry bide_columns_
// CHECK: ld.global.nc.{{v4.b32|v2.b64}}
// CHECK: bar.sync
func.func @column_sums(%x: !buffer) -> !bide.buffer<bf16, 1024> {
  %y = bide.alloc : !bide.buffer<bf16, 1024>
  %in = bide.view %x : !buffer as !matrix
  %out = bide.view %y : <bf16, 1024> as !row
  bide.run "sum.dim_IntList"(%in) into(%out) {self = #first, dim = [0]} {node = 0} : (!matrix) -> (!row)
  return %y : !bide.buffer<bf16, 1024>
}
