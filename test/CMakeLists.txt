find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

# These use only the shared libraries, so they also run on machines without LLVM.
add_executable(runtime_tests
  unit/BackwardTest.cpp unit/BundleTest.cpp unit/CallTest.cpp unit/DriverTest.cpp
  unit/PlanTest.cpp unit/TuningTest.cpp unit/headers.c)
target_link_libraries(runtime_tests PRIVATE attnc_compiler attnc_format attnc_npy GTest::gmock_main
  ${CMAKE_DL_LIBS})
set_source_files_properties(unit/headers.c PROPERTIES COMPILE_OPTIONS "-pedantic-errors")
install(TARGETS runtime_tests RUNTIME DESTINATION bin COMPONENT tests)

add_executable(simulator_tests unit/DifferentiateTest.cpp unit/SimulatorTest.cpp)
target_link_libraries(simulator_tests PRIVATE attnc_lowering attnc_simulator attnc_runtime
  GTest::gmock_main)

add_test(NAME passes COMMAND ${LLVM_TOOLS_BINARY_DIR}/lit --succinct --verbose
  --param build=${PROJECT_BINARY_DIR} --param llvm=${LLVM_TOOLS_BINARY_DIR}
  ${CMAKE_CURRENT_SOURCE_DIR}/lit)
add_test(NAME runtime COMMAND runtime_tests --gtest_brief=1)
add_test(NAME simulator COMMAND simulator_tests --gtest_brief=1)
add_test(NAME python COMMAND Python3::Interpreter -m pytest -q -n auto --maxprocesses 8
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(python PROPERTIES TIMEOUT 2400 ENVIRONMENT
  "ATTNC_BIN_DIR=${PROJECT_BINARY_DIR}/bin;ATTNC_LIBRARY_DIR=${PROJECT_BINARY_DIR}/lib")
