# Builds against an installed attnc; see docs/inference.md.
cmake_minimum_required(VERSION 3.25)
project(engine C)
find_package(attnc 0.1 REQUIRED)

add_executable(engine engine.c model.c)
target_link_libraries(engine PRIVATE attnc::runtime m)
# Only the simulator needs the compiler's library. A server has the runtime alone.
if(TARGET attnc::compiler)
  target_link_libraries(engine PRIVATE attnc::compiler)
  target_compile_definitions(engine PRIVATE WITH_SIMULATOR)
endif()
