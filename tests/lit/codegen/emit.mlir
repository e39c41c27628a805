// The emitters, on kernels as fusion leaves them.
// RUN: bide-opt %s --bide-form-kernels --bide-fuse -o %t
// RUN: bide-opt %t --bide-emit-gpu | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: bide-opt %t --bide-emit-cpu | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: bide-opt %t --bide-emit-gpu --bide-simulate-gpu \
// RUN:   | FileCheck %s --check-prefix=SIMULATED --implicit-check-not=nvvm

// SIMULATED: llvm.call

!t = tensor<65536xf32>
!matrix = tensor<64x1024xf32>

// CHECK-LABEL: llvm.func @loop_0
// GPU-SAME: nvvm.kernel
// GPU: llvm.load {{.*}} invariant {alignment = 16 : i64} : !llvm.ptr<1> -> vector<4xf32>
// CPU: scf.for
// CPU: llvm.load {{.*}} -> vector<8xf32>
// CHECK: arith.negf
// GPU: llvm.store {{.*}} {alignment = 16 : i64} : vector<4xf32>
// CPU-NOT: masked
// CHECK: llvm.return
func.func @loop(%x: !t) -> !t {
  %negated = arith.negf %x : !t
  %y = bide.pack %negated strides [1] : !t -> !t
  return %y : !t
}

// CHECK-LABEL: llvm.func @unaligned_with_a_tail_0
// GPU-COUNT-2: llvm.load {{.*}}alignment = 16{{.*}} -> vector<4xi32>
// GPU: llvm.load {{.*}}alignment = 4
// CPU: llvm.inline_asm
// CPU: llvm.intr.masked.load
// CPU: llvm.inline_asm
// CPU: llvm.intr.masked.store
// CHECK: llvm.return
func.func @unaligned_with_a_tail(%x: !t) -> tensor<1001xf32> {
  %part = bide.reindex %x[d0 + 1] : !t -> tensor<1001xf32>
  %y = bide.pack %part strides [1] : tensor<1001xf32> -> tensor<1001xf32>
  return %y : tensor<1001xf32>
}

// CHECK-LABEL: llvm.func @rows_0
// GPU: nvvm.shfl.sync {{ *}}bfly
// CPU: scf.for {{.*}} -> (vector<32xf32>)
// CHECK: llvm.store {{.*}} : f32, !llvm.ptr
func.func @rows(%flat: !t) -> tensor<64xf32> {
  %x = bide.reindex %flat[d0 * 1024 + d1] : !t -> !matrix
  %sum = bide.reduce sum %x over [1] : !matrix -> tensor<64xf32>
  %y = bide.pack %sum strides [1] : tensor<64xf32> -> tensor<64xf32>
  return %y : tensor<64xf32>
}

// CHECK-LABEL: llvm.func @columns_0
// CHECK: arith.addf {{.*}} : vector<
// CPU-NOT: llvm.store
// CPU: arith.addf
// CPU-NOT: llvm.store
// CPU: arith.addf
// CPU-NOT: llvm.store
// CPU: arith.addf
// CPU: llvm.store
// GPU: llvm.store {{.*}} !llvm.ptr<3>
// GPU: nvvm.barrier0
// GPU: llvm.load {{.*}} !llvm.ptr<3>
// CHECK: llvm.return
func.func @columns(%flat: !t) -> tensor<1024xf32> {
  %x = bide.reindex %flat[d0 * 1024 + d1] : !t -> !matrix
  %y = bide.partial_reduce sum %x chunk 64 : !matrix -> tensor<1024xf32>
  return %y : tensor<1024xf32>
}

// CHECK-LABEL: llvm.func @scatter_0
// CHECK: arith.cmpi uge
// CHECK: llvm.store {{.*}} : i8,
// GPU: llvm.atomicrmw fadd
// CPU-NOT: atomicrmw
// CHECK: llvm.return
func.func @scatter(%x: !t, %i: tensor<65536xi64>, %base: !t) -> !t {
  %code = arith.constant 0 : i64
  %at = bide.check_index %i below [65536] code %code : tensor<65536xi64>
  %y = bide.scatter %x into %base[d1](%at : tensor<65536xi64>) {accumulate} : !t into !t
  return %y : !t
}

// CHECK-LABEL: llvm.func @huge_needs_wide_indices_0
// CHECK: llvm.getelementptr %{{.*}}[%{{.*}}] : (!llvm.ptr{{(<1>)?}}, i64) -> {{.*}}, i8
func.func @huge_needs_wide_indices(%x: tensor<5000000000xi8>) -> tensor<5000000000xi8> {
  %y = bide.pack %x strides [1] : tensor<5000000000xi8> -> tensor<5000000000xi8>
  return %y : tensor<5000000000xi8>
}
