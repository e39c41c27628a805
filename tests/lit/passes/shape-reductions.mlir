// RUN: bide-opt %s --bide-shape-reductions | FileCheck %s
// RUN: bide-opt %s --bide-shape-reductions=gpu-processors=132 | FileCheck %s --check-prefixes=CHECK,GPU

// CHECK-LABEL: @inner_dimensions_become_a_row
// CHECK: bide.reduce sum %{{.*}} over [1] : tensor<6x128xf32> -> tensor<6xf32>
func.func @inner_dimensions_become_a_row(%flat: tensor<768xf32>) -> tensor<6xf32> {
  %x = bide.reindex %flat[d0 * 128 + d1 * 16 + d2] : tensor<768xf32> -> tensor<6x8x16xf32>
  %y = bide.reduce sum %x over [1, 2] : tensor<6x8x16xf32> -> tensor<6xf32>
  return %y : tensor<6xf32>
}

// What counts is the layout in memory: these rows are columns there.
// CHECK-LABEL: @columns_go_in_chunks
// CHECK: bide.partial_reduce max %{{.*}} chunk {{[0-9]+}} : tensor<8192x512xf32>
func.func @columns_go_in_chunks(%flat: tensor<4194304xf32>) -> tensor<512xf32> {
  %x = bide.reindex %flat[d0 + d1 * 512] : tensor<4194304xf32> -> tensor<512x8192xf32>
  %y = bide.reduce max %x over [1] : tensor<512x8192xf32> -> tensor<512xf32>
  return %y : tensor<512xf32>
}

// CHECK-LABEL: @long_row_is_split
// CHECK: bide.reduce sum %{{.*}} over [1] : tensor<[[PIECES:[0-9]+]]x{{[0-9]+}}xf32>
// CHECK: bide.reduce sum %{{.*}} over [1] : tensor<1x[[PIECES]]xf32>
func.func @long_row_is_split(%x: tensor<4194304xf32>) -> tensor<f32> {
  %y = bide.reduce sum %x over [0] : tensor<4194304xf32> -> tensor<f32>
  return %y : tensor<f32>
}

// CHECK-LABEL: @tiny_is_unrolled
// CHECK-NOT: bide.reduce
// CHECK-COUNT-2: arith.muli {{.*}} : tensor<50xi64>
// CHECK-NOT: bide.reduce
func.func @tiny_is_unrolled(%flat: tensor<100xi64>) -> tensor<50xi64> {
  %x = bide.reindex %flat[d0 * 2 + d1] : tensor<100xi64> -> tensor<50x2xi64>
  %y = bide.reduce product %x over [1] : tensor<50x2xi64> -> tensor<50xi64>
  return %y : tensor<50xi64>
}

// CHECK-LABEL: @rows_stay
// CHECK-NEXT: %[[X:.*]] = bide.reindex %arg0[d0 * 512 + d1]
// CHECK-NEXT: %[[Y:.*]] = bide.reduce sum %[[X]] over [1]
// CHECK-NEXT: return %[[Y]]
func.func @rows_stay(%flat: tensor<4194304xf32>) -> tensor<8192xf32> {
  %x = bide.reindex %flat[d0 * 512 + d1] : tensor<4194304xf32> -> tensor<8192x512xf32>
  %y = bide.reduce sum %x over [1] : tensor<8192x512xf32> -> tensor<8192xf32>
  return %y : tensor<8192xf32>
}

// CHECK-LABEL: @chunks_divide_the_columns_of_a_batch
// CHECK: %[[X:.*]] = bide.reindex %arg0[d0 * 512 + d1]
// CHECK: bide.partial_reduce sum %[[X]] chunk {{49|98|196|14|28}} : tensor<12544x512xf32>
func.func @chunks_divide_the_columns_of_a_batch(%flat: tensor<6422528xf32>) -> tensor<64x512xf32> {
  %x = bide.reindex %flat[d0 * 100352 + d1 * 512 + d2] : tensor<6422528xf32> -> tensor<64x196x512xf32>
  %y = bide.reduce sum %x over [1] : tensor<64x196x512xf32> -> tensor<64x512xf32>
  return %y : tensor<64x512xf32>
}

// As in a group norm with channels last: the positions first, and then each group's channels.
// CHECK-LABEL: @outer_stretch_goes_first
// CHECK: bide.partial_reduce sum %{{.*}} : tensor<16384x256xf32>
// CHECK: bide.reduce sum %{{.*}} over [1] : tensor<512x8xf32>
func.func @outer_stretch_goes_first(%flat: tensor<4194304xf32>) -> tensor<16x32xf32> {
  %x = bide.reindex %flat[d0 * 262144 + d1 * 8 + d2 + d3 * 256] : tensor<4194304xf32> -> tensor<16x32x8x1024xf32>
  %y = bide.reduce sum %x over [2, 3] : tensor<16x32x8x1024xf32> -> tensor<16x32xf32>
  return %y : tensor<16x32xf32>
}

// CHECK-LABEL: @three_coordinates_are_three_rows
// GPU-NOT: bide.partial_reduce
// GPU: bide.reduce sum %{{.*}} over [1] : tensor<12288x1024xf32>
func.func @three_coordinates_are_three_rows(%flat: tensor<12582912xf32>) -> tensor<4096x3xf32> {
  %x = bide.reindex %flat[d0 * 3072 + d1 * 3 + d2] : tensor<12582912xf32> -> tensor<4096x1024x3xf32>
  %y = bide.reduce sum %x over [1] : tensor<4096x1024x3xf32> -> tensor<4096x3xf32>
  return %y : tensor<4096x3xf32>
}

// One kernel can then hold each column, and use its sum.
// CHECK-LABEL: @short_columns_that_are_normalized_stay_whole
// GPU: bide.reduce sum %{{.*}} over [1] : tensor<2048x320xf32>
func.func @short_columns_that_are_normalized_stay_whole(%flat: tensor<655360xf32>) -> tensor<32x320x64xf32> {
  %x = bide.reindex %flat[d0 * 20480 + d1 * 64 + d2] : tensor<655360xf32> -> tensor<32x320x64xf32>
  %sum = bide.reduce sum %x over [1] : tensor<32x320x64xf32> -> tensor<32x64xf32>
  %spread = bide.reindex %sum[d0, d2] : tensor<32x64xf32> -> tensor<32x320x64xf32>
  %y = arith.divf %x, %spread : tensor<32x320x64xf32>
  return %y : tensor<32x320x64xf32>
}
