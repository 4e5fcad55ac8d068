attnc_tablegen(attnc_passes_generated passes/Passes.td Passes.h.inc -gen-pass-decls)

add_library(attnc_lowering STATIC
  Compile.cpp
  KernelCache.cpp
  Schedule.cpp
  Tuning.cpp
  UserFiles.cpp
  passes/ApplyBlockLists.cpp
  passes/BoundMask.cpp
  passes/ClassifyLoads.cpp
  passes/Differentiate.cpp
  passes/Expand.cpp
  passes/Intervals.cpp
  passes/MathLibrary.cpp
  passes/NarrowInts.cpp
  passes/Passes.cpp
  passes/RelaxFloats.cpp
  planner/MmaSync.cpp
  planner/Planner.cpp
  planner/Search.cpp
  planner/WgmmaBackward.cpp
  planner/WgmmaForward.cpp
  ptx/Assemble.cpp
  ptx/Backend.cpp
  ptx/InlinePtx.cpp
  ptx/Maps.cpp
  ptx/MmaSync.cpp
  ptx/Pipeline.cpp
  ptx/Reductions.cpp
  ptx/Scalars.cpp
  ptx/Structure.cpp
  ptx/Sums.cpp
  ptx/Transfers.cpp
  ptx/Wgmma.cpp
  schedule/Backward.cpp
  schedule/Diagonals.cpp
  schedule/Dropout.cpp
  schedule/Forward.cpp
  schedule/GradientSums.cpp
  schedule/HopperBackward.cpp
  schedule/HopperForward.cpp
  schedule/KernelBuilder.cpp
  schedule/LearnedSums.cpp
  schedule/LearnedTerms.cpp
  schedule/Logits.cpp
  schedule/Matrices.cpp
  schedule/Merge.cpp
  schedule/MmaBackward.cpp
  schedule/MmaForward.cpp
  schedule/MmaOperands.cpp
  schedule/Pages.cpp
  schedule/Pairs.cpp
  schedule/Plan.cpp
  schedule/PlanKernels.cpp
  schedule/Program.cpp
  schedule/Results.cpp
  schedule/ScoreGradients.cpp
  schedule/ScoreTables.cpp
  schedule/SeenKeys.cpp
  schedule/Sequence.cpp
  schedule/Softmax.cpp
  schedule/StoredBackward.cpp
  schedule/Totals.cpp
  schedule/Work.cpp
  schedule/WorkList.cpp)
add_dependencies(attnc_lowering attnc_passes_generated)
target_link_libraries(attnc_lowering PUBLIC attnc_dialect attnc_format MLIRArithToLLVM
  MLIRBuiltinToLLVMIRTranslation MLIRControlFlowToLLVM MLIRLLVMToLLVMIRTranslation MLIRMathToLLVM
  MLIRNVVMToLLVMIRTranslation MLIRSCFToControlFlow MLIRTransforms MLIRUBToLLVM)
target_precompile_headers(attnc_lowering REUSE_FROM attnc_dialect)
# The kernel cache tells builds apart by this hash.
target_link_options(attnc_lowering INTERFACE LINKER:--build-id=sha1)
