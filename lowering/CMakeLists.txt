attnc_tablegen(attnc_passes_generated passes/Passes.td Passes.h.inc -gen-pass-decls)

add_library(attnc_lowering STATIC
  Compile.cpp
  Planner.cpp
  Schedule.cpp
  passes/ApplyBlockLists.cpp
  passes/BoundMask.cpp
  passes/ClassifyLoads.cpp
  passes/Expand.cpp
  passes/Intervals.cpp
  passes/MathLibrary.cpp
  passes/NarrowInts.cpp
  passes/Passes.cpp
  passes/RelaxFloats.cpp
  ptx/Assemble.cpp
  ptx/Backend.cpp
  ptx/InlinePtx.cpp
  ptx/Maps.cpp
  ptx/Pipeline.cpp
  ptx/Reductions.cpp
  ptx/Scalars.cpp
  ptx/Structure.cpp
  ptx/Transfers.cpp
  ptx/Wgmma.cpp
  schedule/Diagonals.cpp
  schedule/HopperForward.cpp
  schedule/KernelBuilder.cpp
  schedule/Logits.cpp
  schedule/Plan.cpp
  schedule/PlanKernels.cpp
  schedule/Program.cpp
  schedule/Results.cpp
  schedule/ScoreTables.cpp
  schedule/Sequence.cpp
  schedule/Softmax.cpp
  schedule/Work.cpp)
add_dependencies(attnc_lowering attnc_passes_generated)
target_link_libraries(attnc_lowering PUBLIC attnc_dialect attnc_format MLIRArithToLLVM
  MLIRBuiltinToLLVMIRTranslation MLIRControlFlowToLLVM MLIRLLVMToLLVMIRTranslation MLIRMathToLLVM
  MLIRNVVMToLLVMIRTranslation MLIRSCFToControlFlow MLIRTransforms MLIRUBToLLVM)
target_precompile_headers(attnc_lowering REUSE_FROM attnc_dialect)
