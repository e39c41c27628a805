// The verifiers of the ops that carry ATen ops and their views.
// RUN: bide-opt %s --split-input-file --verify-diagnostics

func.func @view_past_the_end(%x: !bide.buffer<f32, 8>) {
  // expected-error @below {{reaches element 8 of 8}}
  bide.view %x : <f32, 8> as <f32 [8] strides [1] offset 1>
  return
}
// -----
func.func @view_of_numbers_as_bools(%x: !bide.buffer<f32, 8>) {
  // expected-error @below {{has elements of 'i1' where it needs 'f32'}}
  bide.view %x : <f32, 8> as <i1 [8] strides [1] offset 0>
  return
}
// -----
func.func @wider_view_past_the_end(%x: !bide.buffer<f32, 8>) {
  // expected-error @below {{reaches element 4}}
  bide.view %x : <f32, 8> as <i64 [5] strides [1] offset 0>
  return
}
// -----
func.func @insert_of_half_an_element(%x: tensor<8xf32>, %v: tensor<8xf16>) {
  // expected-error @below {{cannot write a part of an element}}
  bide.insert %v into %x at !bide.view<f16 [8] strides [1] offset 0> : tensor<8xf16> into tensor<8xf32>
  return
}
// -----
func.func @run_mutates_a_number(%x: f64) {
  // expected-error @below {{mutates input 0, which is not one of its tensors}}
  bide.run "op"(%x) into() {} {mutated = array<i32: 0>, node = 0} : (f64) -> ()
  return
}
// -----
func.func @run_argument() {
  // expected-error @below {{names operand 0, but has only 0 inputs}}
  bide.run "op"() into() {self = [#bide.operand<0>]} {node = 0} : () -> ()
  return
}
// -----
func.func @extract_past_the_end(%x: tensor<8xf32>) {
  // expected-error @below {{reaches element 8 of 8}}
  bide.extract %x at !bide.view<f32 [8] strides [1] offset 1> : tensor<8xf32> -> tensor<8xf32>
  return
}
// -----
func.func @extract_type(%x: tensor<8xf32>) {
  // expected-error @below {{has 'tensor<2x4xf32>' where it needs 'tensor<8xf32>'}}
  bide.extract %x at !bide.view<f32 [8] strides [1] offset 0> : tensor<8xf32> -> tensor<2x4xf32>
  return
}
// -----
func.func @insert_past_the_end(%x: tensor<8xf32>) {
  // expected-error @below {{reaches element 8 of 8}}
  bide.insert %x into %x at !bide.view<f32 [8] strides [1] offset 1> : tensor<8xf32> into tensor<8xf32>
  return
}
// -----
func.func @insert_type(%x: tensor<2x4xf32>, %y: tensor<8xf32>) {
  // expected-error @below {{has 'tensor<2x4xf32>' where it needs 'tensor<8xf32>'}}
  bide.insert %x into %y at !bide.view<f32 [8] strides [1] offset 0> : tensor<2x4xf32> into tensor<8xf32>
  return
}
// -----
func.func @aten_mutates_nothing() {
  // expected-error @below {{mutates input 2}}
  bide.aten "op"() {} {mutated = array<i32: 2>, node = 0} : () -> ()
  return
}
// -----
func.func @aten_update_is_missing(%x: tensor<8xf32>) {
  // expected-error @below {{needs a result for each mutated input}}
  bide.aten "op"(%x) {} {mutated = array<i32: 0>, node = 0} : (tensor<8xf32>) -> ()
  return
}
// -----
func.func @aten_update_type(%x: tensor<8xf32>) {
  // expected-error @below {{where it needs 'tensor<8xf32>'}}
  bide.aten "op"(%x) {} {mutated = array<i32: 0>, node = 0} : (tensor<8xf32>) -> tensor<2x4xf32>
  return
}
// -----
func.func @aten_argument() {
  // expected-error @below {{names operand 1}}
  bide.aten "op"() {self = #bide.operand<1>} {node = 0} : () -> ()
  return
}
// -----
func.func @call_update(%x: tensor<8xf32>) {
  // expected-error @below {{needs a result for each mutated input}}
  bide.call "op"(%x) {layouts = [], mutated = array<i32: 0>, node = 0} : (tensor<8xf32>) -> ()
  return
}
// -----
func.func @call_source(%x: tensor<8xf32>) {
  // expected-error @below {{has no input 1}}
  bide.call "op"(%x) {layouts = [], node = 0, sources = array<i32: 1>} : (tensor<8xf32>) -> ()
  return
}
// -----
func.func @call_layouts(%x: tensor<8xf32>) {
  // expected-error @below {{needs 2 layouts, but has 0}}
  bide.call "op"(%x) {layouts = [], node = 0} : (tensor<8xf32>) -> tensor<8xf32>
  return
}
// -----
func.func @call_past_the_end() {
  // expected-error @below {{reaches element 8 of 8}}
  bide.call "op"() {layouts = [!bide.view<f32 [8] strides [1] offset 1>], node = 0} : () -> tensor<8xf32>
  return
}
