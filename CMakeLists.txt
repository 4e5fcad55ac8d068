cmake_minimum_required(VERSION 3.25)
if(ATTNC_FROM_BUILD)
  project(attnc NONE)
  include(cmake/FromBuild.cmake)
  return()
endif()

include(cmake/Requirements.cmake)
project(attnc VERSION 0.1.0 LANGUAGES C CXX)

option(ATTNC_RUNTIME_ONLY "Build only the runtime, which needs no LLVM" OFF)
option(ATTNC_BUILD_TESTS "Build the tests and attnc-opt" ON)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")

# Contraction is off because the simulator and the reference must round where their code says so.
add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers
  -ffp-contract=off -ffunction-sections -fdata-sections)
add_link_options(LINKER:--gc-sections LINKER:--as-needed)
include_directories(${PROJECT_SOURCE_DIR} runtime/include lowering/include simulator/include)

find_program(CCACHE ccache)
if(CCACHE AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros
    ${CCACHE})
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:SHELL:-Xclang -fno-pch-timestamp>")
endif()

find_package(Threads REQUIRED)
include(cmake/ExportOnlyC.cmake)
add_subdirectory(runtime)

if(ATTNC_RUNTIME_ONLY)
  include(cmake/Install.cmake)
  return()
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=lld ATTNC_HAS_LLD)
attnc_require(ATTNC_HAS_LLD lld)
add_link_options(-fuse-ld=lld)
include(cmake/Mlir.cmake)
add_subdirectory(dialect)
add_subdirectory(lowering)
add_subdirectory(simulator)
add_subdirectory(tools)
include(cmake/Install.cmake)

if(ATTNC_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
