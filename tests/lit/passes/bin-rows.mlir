// RUN: bide-opt %s --bide-form-kernels --bide-fuse=gpu --bide-bin-rows -o %t
// RUN: FileCheck %s < %t
// RUN: bide-opt %t --bide-emit-gpu | FileCheck %s --check-prefix=EMITTED

!values = tensor<64x48xbf16>
!wide = tensor<64x48xf32>
!places = tensor<64x48xi64>
!sums = tensor<2048xf32>

// CHECK-LABEL: @own_rows
// CHECK: %[[SUMS:.*]] = bide.kernel [64, 48]{{.*}}bide.bins = 32{{.*}} -> tensor<2048xbf16>
// CHECK: bide.store {{.*}} {accumulate} : bf16
// CHECK-NOT: bide.kernel
// CHECK: return %[[SUMS]]
// EMITTED-LABEL: llvm.func @own_rows_0
// EMITTED: nvvm.barrier0
// EMITTED: llvm.atomicrmw fadd {{.*}} !llvm.ptr<3>
// EMITTED: nvvm.barrier0
// EMITTED: llvm.store {{.*}} : bf16, !llvm.ptr<1>
func.func @own_rows(%x: tensor<3072xbf16>, %i: tensor<3072xi64>) -> tensor<2048xbf16> {
  %zero = arith.constant 0.0 : f32
  %code = arith.constant 0 : i64
  %zeros = bide.splat %zero : f32 -> !sums
  %base = bide.pack %zeros strides [1] : !sums -> !sums
  %values = bide.reindex %x[d0 * 48 + d1] : tensor<3072xbf16> -> !values
  %wide = arith.extf %values : !values to !wide
  %given = bide.reindex %i[d0 * 48 + d1] : tensor<3072xi64> -> !places
  %places = bide.check_index %given below [32] code %code : !places
  %sums = bide.scatter %wide into %base[d0 * 32 + d2](%places : !places) {accumulate} : !wide into !sums
  %rounded = arith.truncf %sums : !sums to tensor<2048xbf16>
  %result = bide.pack %rounded strides [1] : tensor<2048xbf16> -> tensor<2048xbf16>
  return %result : tensor<2048xbf16>
}

// CHECK-LABEL: @shared_bins
// CHECK-NOT: bide.bins
// CHECK: return
func.func @shared_bins(%x: tensor<3072xf32>, %i: tensor<3072xi64>) -> !sums {
  %zero = arith.constant 0.0 : f32
  %code = arith.constant 0 : i64
  %zeros = bide.splat %zero : f32 -> !sums
  %base = bide.pack %zeros strides [1] : !sums -> !sums
  %values = bide.reindex %x[d0 * 48 + d1] : tensor<3072xf32> -> !wide
  %given = bide.reindex %i[d0 * 48 + d1] : tensor<3072xi64> -> !places
  %places = bide.check_index %given below [2048] code %code : !places
  %sums = bide.scatter %values into %base[d2](%places : !places) {accumulate} : !wide into !sums
  return %sums : !sums
}
