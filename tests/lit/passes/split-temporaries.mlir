// RUN: bide-opt %s --bide-form-kernels --bide-fuse --bide-split-temporaries="gpu part-bytes=4096 part-rows=32" \
// RUN:   | FileCheck %s --implicit-check-not=bide.call

!x = tensor<256xbf16>
!w = tensor<2048xbf16>
!y = tensor<32768xbf16>
!rows = !bide.view<bf16 [64, 4] strides [4, 1] offset 0>
!weight = !bide.view<bf16 [4, 512] strides [512, 1] offset 0>
!logits = !bide.view<bf16 [64, 512] strides [512, 1] offset 0>
!turned = !bide.view<bf16 [512, 64] strides [1, 512] offset 0>
!gradient = !bide.view<bf16 [512, 4] strides [4, 1] offset 0>

// CHECK-LABEL: @product_over_the_rows_is_summed_in_float32
// CHECK: %[[Y0:.*]] = bide.call "mm"(%arg0, %arg1) {{.*}}[32, 4] strides [4, 1] offset 0>{{.*}} -> tensor<16384xbf16>
// CHECK: %[[G0:.*]] = bide.kernel [1, 16384](%[[Y0]])
// CHECK: %[[SUM0:.*]] = bide.call "mm"(%[[G0]], %arg0) {{.*}} -> tensor<2048xf32>
// CHECK: %[[Y1:.*]] = bide.call "mm"(%arg0, %arg1) {{.*}}[32, 4] strides [4, 1] offset 128>
// CHECK: %[[G1:.*]] = bide.kernel [1, 16384](%[[Y1]])
// CHECK: %[[SUM1:.*]] = bide.call "mm"(%[[G1]], %arg0, %[[SUM0]]) {{.*}}offset 128>{{.*}}mutated = array<i32: 2>
// CHECK: bide.kernel [1, 2048](%[[SUM1]])
// CHECK: arith.truncf
func.func @product_over_the_rows_is_summed_in_float32(%x: !x, %w: !w) -> !w {
  %y = bide.call "mm"(%x, %w) {layouts = [!rows, !weight, !logits], node = 0} : (!x, !w) -> !y
  %negated = arith.negf %y : !y
  %g = bide.pack %negated strides [1] : !y -> !y
  %dw = bide.call "mm"(%g, %x) {layouts = [!turned, !rows, !gradient], node = 1} : (!y, !x) -> !w
  return %dw : !w
}

// CHECK-LABEL: @samples_are_taken_from_each_part
// CHECK: %[[Y0:.*]] = bide.call "mm"
// CHECK: bide.kernel [1, 32](%{{.*}}, %[[Y0]])
// CHECK: %[[Y1:.*]] = bide.call "mm"
// CHECK: %[[SAMPLES:.*]] = bide.kernel [1, 32](%{{.*}}, %[[Y1]])
// CHECK: bide.store %{{.*}}[d1 + 32]
// CHECK: bide.kernel [1, 64](%[[SAMPLES]])
// CHECK: bide.row_reduce max
func.func @samples_are_taken_from_each_part(%x: !x, %w: !w) -> tensor<1xbf16> {
  %y = bide.call "mm"(%x, %w) {layouts = [!rows, !weight, !logits], node = 0} : (!x, !w) -> !y
  %first = bide.reindex %y[d1 * 512] : !y -> tensor<1x64xbf16>
  %most = bide.reduce max %first over [1] : tensor<1x64xbf16> -> tensor<1xbf16>
  %result = bide.pack %most strides [1] : tensor<1xbf16> -> tensor<1xbf16>
  return %result : tensor<1xbf16>
}

// CHECK-LABEL: @rows_are_mixed
// CHECK-COUNT-2: bide.call "mm"{{.*}}tensor<32768xbf16>
func.func @rows_are_mixed(%x: !x, %w: !w) -> !w {
  %y = bide.call "mm"(%x, %w) {layouts = [!rows, !weight, !logits], node = 0} : (!x, !w) -> !y
  %reversed = bide.reindex %y[32767 - d0] : !y -> !y
  %g = bide.pack %reversed strides [1] : !y -> !y
  %dw = bide.call "mm"(%g, %x) {layouts = [!turned, !rows, !gradient], node = 1} : (!y, !x) -> !w
  return %dw : !w
}

// CHECK-LABEL: @result_is_held
// CHECK-COUNT-2: bide.call "mm"{{.*}}tensor<32768xbf16>
func.func @result_is_held(%x: !x, %w: !w) -> (!y, !w) {
  %y = bide.call "mm"(%x, %w) {layouts = [!rows, !weight, !logits], node = 0} : (!x, !w) -> !y
  %dw = bide.call "mm"(%y, %x) {layouts = [!turned, !rows, !gradient], node = 1} : (!y, !x) -> !w
  return %y, %dw : !y, !w
}

// CHECK-LABEL: @peak_is_elsewhere
// CHECK-COUNT-2: bide.call "mm"{{.*}}tensor<32768xbf16>
// CHECK: bide.call "repeat"
func.func @peak_is_elsewhere(%x: !x, %w: !w) -> tensor<65536xbf16> {
  %y = bide.call "mm"(%x, %w) {layouts = [!rows, !weight, !logits], node = 0} : (!x, !w) -> !y
  %dw = bide.call "mm"(%y, %x) {layouts = [!turned, !rows, !gradient], node = 1} : (!y, !x) -> !w
  %large = bide.call "repeat"(%dw) {layouts = [!gradient, !bide.view<bf16 [65536] strides [1] offset 0>], node = 2}
    : (!w) -> tensor<65536xbf16>
  return %large : tensor<65536xbf16>
}
