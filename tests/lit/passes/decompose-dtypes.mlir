// RUN: bide-opt %s --bide-functionalize --bide-decompose | FileCheck %s

!floats = !bide.buffer<f32, 8>
!reals = !bide.view<f32 [8] strides [1] offset 0>
!pairs = !bide.view<complex<f32> [3] strides [1] offset 1>
#self = #bide.operand<0>
#second = #bide.operand<1>

// CHECK-LABEL: @complex_numbers_are_pairs
// CHECK-NOT: complex<
// CHECK: bide.extract %arg0 at !bide.view<f32 [3, 2] strides [2, 1] offset 2>
// CHECK-COUNT-2: arith.mulf {{.*}} : tensor<3x2xf32>
// CHECK: bide.insert {{.*}} into %arg0 at !bide.view<f32 [3, 2] strides [2, 1] offset 2>
func.func @complex_numbers_are_pairs(%x: !floats) -> !floats {
  %z = bide.view %x : !floats as !pairs
  bide.run "mul_.Tensor"(%z, %z) into() {self = #self, other = #second, conjugated = [1]}
      {mutated = array<i32: 0>, node = 0} : (!pairs, !pairs) -> ()
  return %x : !floats
}

// CHECK-LABEL: @a_call_keeps_them
// CHECK: bide.call "sqrt_"(%arg0) {layouts = [!bide.view<complex<f32> [3]
func.func @a_call_keeps_them(%x: !floats) -> !floats {
  %z = bide.view %x : !floats as !pairs
  bide.run "sqrt_"(%z) into() {self = #self} {mutated = array<i32: 0>, node = 0} : (!pairs) -> ()
  return %x : !floats
}

!longs = !bide.view<i64 [4] strides [1] offset 0>

// CHECK-LABEL: @a_wider_view_is_joined_and_split
// CHECK: bide.extract %arg0 at !bide.view<f32 [4, 2] strides [2, 1] offset 0>
// CHECK: arith.shli
// CHECK: arith.shrui
// CHECK: bide.insert {{.*}} into %arg0 at !bide.view<f32 [4, 2] strides [2, 1] offset 0>
func.func @a_wider_view_is_joined_and_split(%x: !floats) -> !floats {
  %v = bide.view %x : !floats as !longs
  bide.run "neg_"(%v) into() {self = #self} {mutated = array<i32: 0>, node = 0} : (!longs) -> ()
  return %x : !floats
}

!bytes = !bide.buffer<i8, 8>
!small = !bide.view<f8E4M3FN [8] strides [1] offset 0>

// CHECK-LABEL: @eight_bit_floats_are_bits
// CHECK-NOT: arith.truncf
// CHECK: %[[BITS:.*]] = arith.trunci {{.*}} : tensor<8xi32> to tensor<8xi8>
// CHECK: bide.insert %[[BITS]] into %arg1 at !bide.view<f8E4M3FN
func.func @eight_bit_floats_are_bits(%x: !floats, %y: !bytes) -> !bytes {
  %from = bide.view %x : !floats as !reals
  %to = bide.view %y : !bytes as !small
  bide.run "copy_"(%to, %from) into() {self = #self, src = #second}
      {mutated = array<i32: 0>, node = 0} : (!small, !reals) -> ()
  return %y : !bytes
}

// CHECK-LABEL: @some_releases_saturate
// CHECK: arith.constant -4.480000e+02
// CHECK: arith.maximumf
// CHECK: arith.minimumf
func.func @some_releases_saturate(%x: !floats, %y: !bytes) -> !bytes {
  %from = bide.view %x : !floats as !reals
  %to = bide.view %y : !bytes as !small
  bide.run "copy_"(%to, %from) into() {self = #self, src = #second, saturates = true}
      {mutated = array<i32: 0>, node = 0} : (!small, !reals) -> ()
  return %y : !bytes
}

!places = !bide.view<i64 [8] strides [1] offset 0>

// CHECK-LABEL: @maxima_are_scattered_as_integers
// CHECK-NOT: math.absf
// CHECK: bide.scatter {{.*}} {accumulate, greatest} : tensor<8xi32>
func.func @maxima_are_scattered_as_integers(%x: !floats, %y: !floats, %i: !bide.buffer<i64, 8>) -> !floats {
  %v = bide.view %x : !floats as !reals
  %at = bide.view %i : !bide.buffer<i64, 8> as !places
  %src = bide.view %y : !floats as !reals
  bide.run "scatter_reduce_.two"(%v, %at, %src) into()
      {self = #self, dim = 0, index = #second, src = #bide.operand<2>, reduce = "amax", include_self = true}
      {mutated = array<i32: 0>, node = 0} : (!reals, !places, !reals) -> ()
  return %x : !floats
}
