// The dialect, with its types and attributes.
#ifndef BIDE_TYPES_TD
#define BIDE_TYPES_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Bide_Dialect : Dialect {
  let name = "bide";
  let cppNamespace = "::bide";
  let summary = "Recorded PyTorch graphs, from the trace down to fused kernels";
  let description = [{
    Values are builtin tensors with signless elements, and elementwise ops are upstream `arith` and `math`.
    A size that is not constant is an expression over symbols, held in the tensor's encoding.
    A *flat* tensor has rank 1 and stands for the contents of one allocation.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::func::FuncDialect", "::mlir::math::MathDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

def ExprParameter : AttrOrTypeParameter<"::bide::Expr", "an integer expression"> {
  let printer = "$_printer << $_self.str()";
  let parser = "::bide::parseExpr($_parser)";
}

def ExprsParameter : AttrOrTypeParameter<"::bide::StoredExprs", "a list of integer expressions"> {
  let cppAccessorType = "::bide::ExprRange";
  let cppStorageType = "::bide::Exprs";
  let printer = "::bide::printExprs($_printer, $_self)";
  let parser = "::bide::parseExprs($_parser)";
}

def ExprsAttr : AttrDef<Bide_Dialect, "Exprs"> {
  let mnemonic = "exprs";
  let summary = "Sizes or indices, such as `[s0 * 8, d0 floordiv 4]`";
  let parameters = (ins ExprsParameter:$values);
  let assemblyFormat = "`<` $values `>`";
  let returnType = "::bide::ExprRange";
  let convertFromStorage = "$_self.getValues()";
  let constBuilderCall = "::bide::ExprsAttr::get($_builder.getContext(), $0)";
}

def OperandAttr : AttrDef<Bide_Dialect, "Operand"> {
  let mnemonic = "operand";
  let summary = "Stands for an operand among the arguments of an ATen op";
  let description = [{ A scalar operand with a `dtype` was a 0-dim tensor on the host, which promotes differently. }];
  let parameters = (ins "unsigned":$index, OptionalParameter<"::mlir::Type">:$dtype);
  let assemblyFormat = "`<` $index (`,` $dtype^)? `>`";
}

def BufferType : TypeDef<Bide_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "Mutable memory";
  let parameters = (ins "::mlir::Type":$elementType, ExprParameter:$size);
  let assemblyFormat = "`<` $elementType `,` $size `>`";
}

def ViewType : TypeDef<Bide_Dialect, "View"> {
  let mnemonic = "view";
  let summary = "A strided window on a buffer: what PyTorch calls a tensor";
  let description = [{ Strides and offset count the view's own elements, which may differ from the buffer's. }];
  let parameters = (ins "::mlir::Type":$dtype, ExprsParameter:$sizes, ExprsParameter:$strides, ExprParameter:$offset);
  let assemblyFormat = "`<` $dtype $sizes `strides` $strides `offset` $offset `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// The position in the buffer of the element at d0, d1, ...
    Expr getAddress() const;
    /// Whether the view addresses each of `size` elements exactly once.
    bool covers(const Expr& size) const;
    ::mlir::RankedTensorType getValueType() const;
    bool isConstant() const {
      return getOffset().isConstant() &&
             ::llvm::all_of(::llvm::concat<const Expr>(getSizes(), getStrides()), std::mem_fn(&Expr::isConstant));
    }
    // These three are for a view that is constant.
    int64_t size(size_t dim) const { return getSizes()[dim].constantPart(); }
    int64_t stride(size_t dim) const { return getStrides()[dim].constantPart(); }
    int64_t offset() const { return getOffset().constantPart(); }
    /// The last two dimensions change places.
    ViewType transposed() const {
      Exprs sizes(getSizes());
      Exprs strides(getStrides());
      for (Exprs* dims : {&sizes, &strides}) std::swap(dims->end()[-1], dims->end()[-2]);
      return get(getContext(), getDtype(), sizes, strides, getOffset());
    }
    /// The same bytes, with one more dimension for the parts of each element.
    ViewType splitInto(::mlir::Type part) const;
    /// Splits complex numbers, as `torch.view_as_real` does.
    ViewType asReal() const;
  }];
}

def ReduceKind : I32Enum<"ReduceKind", "how a reduction combines values", [
    I32EnumCase<"Sum", 0, "sum">, I32EnumCase<"Product", 1, "product">,
    I32EnumCase<"Max", 2, "max">, I32EnumCase<"Min", 3, "min">]> {
  let cppNamespace = "::bide";
}
def ReduceKindAttr : EnumAttr<Bide_Dialect, ReduceKind, "reduce_kind">;

#endif
