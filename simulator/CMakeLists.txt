add_library(attnc_simulator STATIC
  Block.cpp
  Bytecode.cpp
  Findings.cpp
  GlobalMemory.cpp
  Interruption.cpp
  Judge.cpp
  Logit.cpp
  Operands.cpp
  Outliers.cpp
  Mma.cpp
  Quantiser.cpp
  Reference.cpp
  ReferenceStatistics.cpp
  ReferenceTangents.cpp
  RowAttention.cpp
  RowFunction.cpp
  ScalarOps.cpp
  SimulatedDevice.cpp
  TileInstructions.cpp
  Transfers.cpp)
target_link_libraries(attnc_simulator PUBLIC attnc_dialect attnc_format Threads::Threads)
target_precompile_headers(attnc_simulator REUSE_FROM attnc_dialect)
