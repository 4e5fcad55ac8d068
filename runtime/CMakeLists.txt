# What the compiler shares with the runtime: the bundle format, the checks of a call, and the
# architecture table.
add_library(attnc_format STATIC Architecture.cpp Bindings.cpp BundleFormat.cpp BundleInfo.cpp
  Call.cpp MergeCall.cpp Operand.cpp Pooling.cpp WriteCall.cpp)

add_library(attnc_runtime SHARED
  Api.cpp Arrangement.cpp CudaDevice.cpp CudaDriver.cpp Module.cpp Proofs.cpp TileReport.cpp)
target_link_libraries(attnc_runtime PRIVATE attnc_format ${CMAKE_DL_LIBS} Threads::Threads)
target_compile_definitions(attnc_runtime PRIVATE ATTNC_VERSION="${PROJECT_VERSION}")
attnc_ship_library(attnc_runtime)

add_library(attnc_runtime_static STATIC
  $<TARGET_OBJECTS:attnc_runtime> $<TARGET_OBJECTS:attnc_format>)
target_link_libraries(attnc_runtime_static PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(attnc_runtime_static PROPERTIES LINKER_LANGUAGE CXX)
