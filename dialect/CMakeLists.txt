attnc_tablegen(attnc_attn_generated attn/AttnOps.td
  AttnOps.h.inc -gen-op-decls AttnOps.cpp.inc -gen-op-defs
  AttnDialect.h.inc -gen-dialect-decls AttnDialect.cpp.inc -gen-dialect-defs
  AttnEnums.h.inc -gen-enum-decls AttnEnums.cpp.inc -gen-enum-defs)
attnc_tablegen(attnc_tile_generated tile/TileOps.td
  TileOps.h.inc -gen-op-decls TileOps.cpp.inc -gen-op-defs
  TileDialect.h.inc -gen-dialect-decls TileDialect.cpp.inc -gen-dialect-defs
  TileEnums.h.inc -gen-enum-decls TileEnums.cpp.inc -gen-enum-defs
  TileTypes.h.inc -gen-typedef-decls TileTypes.cpp.inc -gen-typedef-defs
  TileAttrs.h.inc -gen-attrdef-decls TileAttrs.cpp.inc -gen-attrdef-defs)
attnc_tablegen(attnc_layouts_generated tile/TileLayouts.td
  TileLayouts.h.inc -gen-attr-interface-decls TileLayouts.cpp.inc -gen-attr-interface-defs)

add_library(attnc_dialect STATIC
  Dialects.cpp
  Expr.cpp
  ForkGuard.cpp
  Map.cpp
  attn/AttnOps.cpp
  attn/Dependence.cpp
  parser/EmitCalls.cpp parser/EmitExpressions.cpp
  parser/EmitLoops.cpp
  parser/EmitStatements.cpp
  parser/Floats.cpp
  parser/Grid.cpp
  parser/Hooks.cpp
  parser/Lexer.cpp
  parser/Operators.cpp
  parser/Parser.cpp
  parser/Program.cpp
  tile/TileLayouts.cpp
  tile/TileOps.cpp
  tile/TileTypes.cpp)
add_dependencies(attnc_dialect attnc_attn_generated attnc_tile_generated attnc_layouts_generated)
target_link_libraries(attnc_dialect PUBLIC MLIRArithDialect MLIRMathDialect MLIRSCFDialect MLIRIR
  ${ATTNC_LLVM_LIBRARIES})
# Everything that uses MLIR reuses this precompiled header.
target_precompile_headers(attnc_dialect PRIVATE Dialects.h)
