add_library(attnc_compiler SHARED library/CompilerApi.cpp library/SimulatorApi.cpp)
target_link_libraries(attnc_compiler PRIVATE attnc_lowering attnc_simulator PUBLIC attnc_runtime)
target_precompile_headers(attnc_compiler REUSE_FROM attnc_dialect)
set_target_properties(attnc_compiler PROPERTIES DEFINE_SYMBOL "")
attnc_ship_library(attnc_compiler)

foreach(package CLI11 nlohmann_json PNG)
  find_package(${package} QUIET)
  attnc_require(${package}_FOUND ${package})
endforeach()

add_library(attnc_npy STATIC attnc/HostTensor.cpp attnc/Npy.cpp)
add_executable(attnc
  attnc/Check.cpp
  attnc/Commands.cpp
  attnc/Coverage.cpp
  attnc/Flags.cpp
  attnc/Inputs.cpp
  attnc/Job.cpp
  attnc/OrderView.cpp
  attnc/Output.cpp
  attnc/PlacedCall.cpp
  attnc/Program.cpp
  attnc/Show.cpp
  attnc/Tune.cpp
  attnc/main.cpp)
target_link_libraries(attnc PRIVATE attnc_compiler attnc_options attnc_npy CLI11::CLI11
  nlohmann_json::nlohmann_json PNG::PNG Threads::Threads)
attnc_ship(attnc)

if(ATTNC_BUILD_TESTS)
  add_executable(attnc-opt attnc-opt.cpp)
  target_link_libraries(attnc-opt PRIVATE attnc_lowering MLIROptLib)
  attnc_ship(attnc-opt)
endif()
