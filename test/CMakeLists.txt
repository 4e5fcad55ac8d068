find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

# These use only the shared libraries, so they also run on machines without LLVM.
add_executable(runtime_tests
  unit/AccuracyTest.cpp unit/BackwardTest.cpp unit/BundleTest.cpp unit/CallTest.cpp
  unit/FaultTest.cpp unit/InferenceTest.cpp unit/NpyTest.cpp unit/PlanTest.cpp
  unit/StatisticsTest.cpp unit/TangentsTest.cpp unit/TuningTest.cpp unit/headers.c)
target_link_libraries(runtime_tests PRIVATE attnc_compiler attnc_format attnc_npy GTest::gmock_main
  ${CMAKE_DL_LIBS})
set_source_files_properties(unit/headers.c PROPERTIES COMPILE_OPTIONS "-pedantic-errors")
install(TARGETS runtime_tests RUNTIME DESTINATION bin COMPONENT tests EXCLUDE_FROM_ALL)

add_executable(simulator_tests unit/DifferentiateTest.cpp unit/SimulatorTest.cpp)
target_link_libraries(simulator_tests PRIVATE attnc_lowering attnc_simulator attnc_runtime
  GTest::gmock_main)

# The runtime's dlopen finds this one, since it is loaded already.
add_library(cuda_mock SHARED mock/CudaMock.cpp)
set_target_properties(cuda_mock PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock)
add_executable(launch_tests mock/LaunchTest.cpp)
target_link_libraries(launch_tests PRIVATE attnc_compiler attnc_format attnc_npy cuda_mock
  GTest::gmock_main)

add_executable(launch_bench ${PROJECT_SOURCE_DIR}/bench/launch.cpp)
target_link_libraries(launch_bench PRIVATE attnc_compiler ${CMAKE_DL_LIBS})
install(TARGETS launch_bench RUNTIME DESTINATION bin COMPONENT tests EXCLUDE_FROM_ALL)

# Tests build these against an installation. Here they only give the linter their flags.
add_library(users OBJECT EXCLUDE_FROM_ALL install/head_size.c
  ${PROJECT_SOURCE_DIR}/examples/engine/engine.c ${PROJECT_SOURCE_DIR}/examples/engine/model.c)
target_compile_definitions(users PRIVATE WITH_SIMULATOR)

set(binaries ATTNC_BIN_DIR=${PROJECT_BINARY_DIR}/bin ATTNC_LIBRARY_DIR=${PROJECT_BINARY_DIR}/lib)
foreach(tool lit FileCheck)
  find_program(ATTNC_${tool} ${tool} REQUIRED
    HINTS ${LLVM_TOOLS_BINARY_DIR} ${LLVM_TOOLS_BINARY_DIR}/../libexec/llvm)
endforeach()
get_filename_component(test_tools ${ATTNC_FileCheck} DIRECTORY)
add_test(NAME passes COMMAND ${ATTNC_lit} --succinct --verbose
  --param build=${PROJECT_BINARY_DIR} --param llvm=${test_tools}
  ${CMAKE_CURRENT_SOURCE_DIR}/lit)
add_test(NAME runtime COMMAND runtime_tests --gtest_brief=1)
add_test(NAME launch COMMAND launch_tests --gtest_brief=1)
add_test(NAME simulator COMMAND simulator_tests --gtest_brief=1)
add_test(NAME python COMMAND Python3::Interpreter -m pytest -q -n auto --maxprocesses 8
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(python PROPERTIES TIMEOUT 3000 ENVIRONMENT
  "${binaries};CC=${CMAKE_C_COMPILER}")
add_test(NAME layers COMMAND Python3::Interpreter -m pytest -q test/test_layers.py
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME install COMMAND Python3::Interpreter -m pytest -q test/install
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(install PROPERTIES ENVIRONMENT
  "ATTNC_BUILD_DIR=${PROJECT_BINARY_DIR};CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER}")

include(Sanitizers.cmake)
