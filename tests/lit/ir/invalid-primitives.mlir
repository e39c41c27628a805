// RUN: bide-opt %s --split-input-file --verify-diagnostics

func.func @pack_stride_count(%x: tensor<2x4xf32>) {
  // expected-error @below {{needs 2 expressions, but has 1}}
  bide.pack %x strides [1] : tensor<2x4xf32> -> tensor<8xf32>
  return
}
// -----
func.func @pack_negative_stride(%x: tensor<8xf32>) {
  // expected-error @below {{'-1' is not a valid size, stride or offset}}
  bide.pack %x strides [-1] : tensor<8xf32> -> tensor<8xf32>
  return
}
// -----
func.func @pack_gaps(%x: tensor<2x4xf32>) {
  // expected-error @below {{has strides that leave gaps or overlap}}
  bide.pack %x strides [5, 1] : tensor<2x4xf32> -> tensor<8xf32>
  return
}
// -----
func.func @pack_size(%x: tensor<2x4xf32>) {
  // expected-error @below {{where it needs 'tensor<8xf32>'}}
  bide.pack %x strides [4, 1] : tensor<2x4xf32> -> tensor<9xf32>
  return
}
// -----
func.func @scatter_elements(%x: tensor<8xf32>, %i: tensor<4xi64>) {
  // expected-error @below {{has elements of 'i64'}}
  bide.scatter %i into %x[d0] : tensor<4xi64> into tensor<8xf32>
  return
}
// -----
func.func @scatter_indices(%x: tensor<8xf32>, %i: tensor<4xi64>) {
  // expected-error @below {{needs indices with the sizes of}}
  bide.scatter %x into %x[d1](%i : tensor<4xi64>) : tensor<8xf32> into tensor<8xf32>
  return
}
// -----
func.func @scatter_address(%x: tensor<8xf32>) {
  // expected-error @below {{uses d1, but has only 1 dimensions}}
  bide.scatter %x into %x[d1] : tensor<8xf32> into tensor<8xf32>
  return
}
// -----
func.func @splat_elements(%x: f64) {
  // expected-error @below {{has elements of 'f64'}}
  bide.splat %x : f64 -> tensor<8xf32>
  return
}
// -----
func.func @reindex_elements(%x: tensor<8xf32>) {
  // expected-error @below {{has elements of 'f32'}}
  bide.reindex %x[d0] : tensor<8xf32> -> tensor<4xi64>
  return
}
// -----
func.func @reindex_indices(%x: tensor<8xf32>, %i: tensor<4xi64>) {
  // expected-error @below {{needs indices with the sizes of}}
  bide.reindex %x[d1](%i : tensor<4xi64>) : tensor<8xf32> -> tensor<8xf32>
  return
}
// -----
func.func @reindex_rank(%x: tensor<2x4xf32>) {
  // expected-error @below {{needs 2 expressions, but has 1}}
  bide.reindex %x[d0] : tensor<2x4xf32> -> tensor<8xf32>
  return
}
// -----
func.func @overlay_elements(%x: tensor<8xf32>, %i: tensor<4xi64>) {
  // expected-error @below {{has elements of 'i64'}}
  bide.overlay %i[d0] over %x : tensor<4xi64> over tensor<8xf32>
  return
}
// -----
func.func @overlay_index(%x: tensor<8xf32>) {
  // expected-error @below {{uses d1}}
  bide.overlay %x[d1] over %x : tensor<8xf32> over tensor<8xf32>
  return
}
// -----
func.func @reduce_order(%x: tensor<2x4xf32>) {
  // expected-error @below {{needs increasing dimensions of its source}}
  bide.reduce sum %x over [1, 0] : tensor<2x4xf32> -> tensor<f32>
  return
}
// -----
func.func @reduce_type(%x: tensor<2x4xf32>) {
  // expected-error @below {{where it needs 'tensor<2xf32>'}}
  bide.reduce sum %x over [1] : tensor<2x4xf32> -> tensor<4xf32>
  return
}
// -----
func.func @partial_reduce_size(%x: tensor<2x4xf32>) {
  // expected-error @below {{where it needs 'tensor<8xf32>'}}
  bide.partial_reduce sum %x chunk 1 : tensor<2x4xf32> -> tensor<4xf32>
  return
}
// -----
func.func @index_dimension() {
  // expected-error @below {{uses d1, but has only 1 dimensions}}
  bide.index [d1] : tensor<4xi64>
  return
}
// -----
func.func @check_size(%i: tensor<4xi64>, %code: i64) {
  // expected-error @below {{uses d0, but has only 0 dimensions}}
  bide.check_index %i below [d0] code %code : tensor<4xi64>
  return
}
// -----
func.func @philox_stream(%seed: i64) {
  // expected-error @below {{needs 3 expressions, but has 1}}
  bide.philox %seed, %seed [d0] : tensor<4xi32>
  return
}
