# `make sanitize`: copies of the tests under sanitizers, and the fuzzers. The passes stay as they
# are, like MLIR itself.
add_custom_target(sanitized)

# attnc_sources_of(variable targets...)
function(attnc_sources_of variable)
  set(all)
  foreach(target IN LISTS ARGN)
    get_target_property(sources ${target} SOURCES)
    get_target_property(folder ${target} SOURCE_DIR)
    list(TRANSFORM sources PREPEND ${folder}/)
    list(APPEND all ${sources})
  endforeach()
  set(${variable} ${all} PARENT_SCOPE)
endfunction()

# attnc_instrumented(name sanitizers sources...) passes the sanitizers on to what links it.
function(attnc_instrumented name sanitizers)
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${ARGN})
  target_compile_options(${name} PUBLIC -O1 -gline-tables-only -fsanitize=${sanitizers}
    -fno-sanitize=vptr,function -fno-sanitize-recover=all)
  target_compile_definitions(${name} PRIVATE ATTNC_VERSION="${PROJECT_VERSION}")
  target_link_options(${name} PUBLIC -fsanitize=${sanitizers})
  add_dependencies(${name} attnc_lowering)
  # Or the linter would read each file once for each copy.
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

function(attnc_sanitized_executable name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" LINK)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE ${ARG_LINK})
  add_dependencies(sanitized ${name})
endfunction()

# Uninstrumented MLIR hands out memory that its instrumented headers would have poisoned.
set(environment ASAN_OPTIONS=allow_user_poisoning=0:detect_container_overflow=0)
attnc_sources_of(plain attnc_format attnc_runtime attnc_npy)
attnc_sources_of(with_mlir attnc_simulator attnc_compiler)

# attnc_sanitize(suffix sanitizers tests...)
function(attnc_sanitize suffix sanitizers)
  attnc_instrumented(runtime_${suffix} ${sanitizers} ${plain})
  attnc_instrumented(simulator_${suffix} ${sanitizers} ${with_mlir})
  target_precompile_headers(simulator_${suffix} PRIVATE ${PROJECT_SOURCE_DIR}/dialect/Dialects.h)
  target_link_libraries(simulator_${suffix} PUBLIC runtime_${suffix} attnc_lowering)
  foreach(test IN LISTS ARGN)
    attnc_sources_of(sources ${test}_tests)
    attnc_sanitized_executable(${test}_tests_${suffix} ${sources}
      LINK simulator_${suffix} GTest::gmock_main ${CMAKE_DL_LIBS})
    set_target_properties(${test}_tests_${suffix} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    add_test(NAME ${test}_${suffix} COMMAND ${test}_tests_${suffix} --gtest_brief=1)
    set_tests_properties(${test}_${suffix} PROPERTIES LABELS sanitized ENVIRONMENT "${environment}")
  endforeach()
  target_link_libraries(launch_tests_${suffix} PRIVATE cuda_mock)
endfunction()

attnc_sanitize(asan address,undefined runtime launch simulator)
attnc_sanitize(tsan thread runtime launch)
# The tests of garbage take most of the time, and look for bad addresses, not for races.
set_property(TEST runtime_tsan APPEND PROPERTY ENVIRONMENT "GTEST_FILTER=-*NeverHangs*")

attnc_sources_of(parser attnc_dialect)
list(FILTER parser INCLUDE REGEX /parser/)
attnc_instrumented(runtime_fuzzed fuzzer,address,undefined ${plain})
attnc_instrumented(parser_fuzzed fuzzer,address,undefined ${parser})
target_precompile_headers(parser_fuzzed PRIVATE ${PROJECT_SOURCE_DIR}/dialect/Dialects.h)
attnc_sanitized_executable(fuzz_parser fuzz/FuzzParser.cpp LINK parser_fuzzed attnc_dialect)
attnc_sanitized_executable(fuzz_npy fuzz/FuzzNpy.cpp LINK runtime_fuzzed)
attnc_sanitized_executable(fuzz_bundle fuzz/FuzzBundle.cpp LINK runtime_fuzzed ${CMAKE_DL_LIBS})
add_test(NAME fuzzers COMMAND Python3::Interpreter -m pytest -q test/fuzz
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(fuzzers PROPERTIES LABELS sanitized ENVIRONMENT "${environment};${binaries}")
