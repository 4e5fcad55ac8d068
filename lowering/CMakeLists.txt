attnc_tablegen(attnc_passes_generated passes/Passes.td Passes.h.inc -gen-pass-decls)

add_library(attnc_lowering STATIC
  Compile.cpp
  KernelCache.cpp
  Request.cpp
  Schedule.cpp
  Terms.cpp
  Tuning.cpp
  UserFiles.cpp
  passes/ApplyBlockLists.cpp
  passes/BoundMask.cpp
  passes/ClassifyLoads.cpp
  passes/CountWaits.cpp
  passes/Differentiate.cpp
  passes/DoubleMath.cpp
  passes/Expand.cpp
  passes/FindFaults.cpp
  passes/Intervals.cpp
  passes/MathLibrary.cpp
  passes/NarrowInts.cpp
  passes/NumberLines.cpp
  passes/Passes.cpp
  passes/RelaxFloats.cpp
  passes/Slope.cpp
  planner/MmaSync.cpp
  planner/Planner.cpp
  planner/Search.cpp
  planner/WgmmaBackward.cpp
  planner/WgmmaForward.cpp
  planner/WgmmaWide.cpp
  ptx/Assemble.cpp
  ptx/Backend.cpp
  ptx/Float8.cpp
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
  schedule/backward/Backward.cpp
  schedule/backward/DeltaError.cpp
  schedule/backward/Epilogue.cpp
  schedule/backward/GradientSums.cpp
  schedule/backward/HopperBackward.cpp
  schedule/backward/LearnedSums.cpp
  schedule/backward/LearnedTerms.cpp
  schedule/backward/MainLoop.cpp
  schedule/backward/MainLoopFused.cpp
  schedule/backward/MainLoopPlain.cpp
  schedule/backward/MmaBackward.cpp
  schedule/backward/Pipeline.cpp
  schedule/backward/Producers.cpp
  schedule/backward/Rounds.cpp
  schedule/backward/RowStats.cpp
  schedule/backward/RowSums.cpp
  schedule/backward/ScoreGradients.cpp
  schedule/backward/SlowBackward.cpp
  schedule/backward/StoredGemm.cpp
  schedule/backward/StoredTiles.cpp
  schedule/builder/KernelBuilder.cpp
  schedule/builder/Ring.cpp
  schedule/cache/Places.cpp
  schedule/cache/Runs.cpp
  schedule/cache/Writer.cpp
  schedule/forward/Epilogue.cpp
  schedule/forward/Finisher.cpp
  schedule/forward/Forward.cpp
  schedule/forward/HopperForward.cpp
  schedule/forward/MainLoop.cpp
  schedule/forward/MainLoop16Bit.cpp
  schedule/forward/MainLoopE4m3.cpp
  schedule/forward/Merge.cpp
  schedule/forward/MmaForward.cpp
  schedule/forward/Pipeline.cpp
  schedule/forward/Producers.cpp
  schedule/forward/Scales.cpp
  schedule/forward/SlowForward.cpp
  schedule/forward/SplitMerge.cpp
  schedule/forward/WideLoop.cpp
  schedule/guards/Faults.cpp
  schedule/guards/IndexChecks.cpp
  schedule/guards/Repair.cpp
  schedule/guards/RowWalk.cpp
  schedule/operands/GatheredSources.cpp
  schedule/operands/MmaOperands.cpp
  schedule/operands/Pages.cpp
  schedule/operands/Quantised.cpp
  schedule/operands/Quantisers.cpp
  schedule/operands/TileSource.cpp
  schedule/program/Diagonals.cpp
  schedule/program/Dropout.cpp
  schedule/program/Logits.cpp
  schedule/program/Matrices.cpp
  schedule/program/Pairs.cpp
  schedule/program/Program.cpp
  schedule/program/ScoreTables.cpp
  schedule/program/Sequence.cpp
  schedule/program/Softmax.cpp
  schedule/work/Counter.cpp
  schedule/work/HeadTiles.cpp
  schedule/work/ListKernel.cpp
  schedule/work/ListedItems.cpp
  schedule/work/PartialBits.cpp
  schedule/work/Plan.cpp
  schedule/work/PlanKernels.cpp
  schedule/work/Prefixes.cpp
  schedule/work/SeenKeys.cpp
  schedule/work/TileBounds.cpp
  schedule/work/TileListKernel.cpp
  schedule/work/TileLists.cpp
  schedule/work/Work.cpp
  schedule/work/WorkList.cpp
  schedule/work/WorkQueue.cpp
  target/Target.cpp)
add_dependencies(attnc_lowering attnc_passes_generated)
target_link_libraries(attnc_lowering PUBLIC attnc_dialect attnc_format MLIRArithToLLVM
  MLIRBuiltinToLLVMIRTranslation MLIRControlFlowToLLVM MLIRLLVMIRTransforms
  MLIRLLVMToLLVMIRTranslation MLIRMathToLLVM
  MLIRNVVMToLLVMIRTranslation MLIRSCFToControlFlow MLIRTransforms MLIRUBToLLVM)
target_link_libraries(attnc_lowering PUBLIC attnc_options)
target_precompile_headers(attnc_lowering REUSE_FROM attnc_dialect)
# The kernel cache tells builds apart by this hash.
target_link_options(attnc_lowering INTERFACE LINKER:--build-id=sha1)
